// Why a point has no value, and which files were left out.

const STATUSES = ["failed", "skipped", "stopped", "other version", "not measured", "not in the set"];

function missingView(machine, controls) {
  const run = controls.run(machine, "Commit", [...machine.commits.keys()], "Today");
  const tried = new Set(machine.points.map((point) => point.suite));
  const suites = [...SUITES.values()].filter((suite) => tried.has(suite) || machine.devices.includes(suite.device));
  const all = suites.flatMap((suite) =>
    [...suite.cases.keys()].flatMap((name) => suite.variants.map((variant) => [suite.name, name, variant])),
  );
  const chosen = filterByPoint(controls, all, (names) => names);
  const missing = chosen.map((names) => missingRow(machine, names, run)).filter(Boolean);
  const byStatus = grouped(missing, (row) => row.status);
  const status = controls.select("status", "Status", STATUSES, { all: "Any status" });
  const rows = STATUSES.filter((name) => status === null || name === status).flatMap(
    (name) => byStatus.get(name) ?? [],
  );

  const counts = STATUSES.filter((name) => byStatus.has(name)).map(
    (name) => `${byStatus.get(name).length.toLocaleString("en-US")} ${name}`,
  );
  const whole = chosen.length > 0 && missing.length === 0;
  const span = machine.commits.at(-1).index - machine.commits[0].index + 1;
  const unmeasured = span - machine.commits.length;
  return [
    damagedCard(controls),
    card(
      "Points without a value",
      counts.join(", "),
      rows.length
        ? missingTable(machine, controls, rows)
        : whole
          ? empty("None: each of these points has a value.")
          : noneMatch(machine, "missing"),
      unmeasured > 0 &&
        note(`This machine has no results for ${unmeasured} of the ${span} commits from its first to its last.`),
    ),
    straysCard(controls),
  ];
}

/** Null if the point has all its values. */
function missingRow(machine, [suiteName, caseName, variant], asked) {
  const point = machine.point(suiteName, caseName, variant);
  const run = asked ?? point?.triedRuns.at(-1) ?? null;
  const hasValues = point?.runs.includes(run);
  const row = { suiteName, caseName, variant, point, run };
  const why = (at) => machine.whyMissing(SUITES.get(suiteName), caseName, variant, at);
  if (!hasValues || point.absences.has(run)) return { ...row, hasValues, ...why(run) };
  const last = machine.commits.length - 1;
  if (asked !== null || run === last) return null;
  const later = counted(last - run, "later measured commit");
  return { ...row, status: "stopped", reason: `Its curve ends here: no run of ${later} tried it. ${why(last).reason}` };
}

function missingTable(machine, controls, rows) {
  const columns = [
    { title: "Status", cell: (row) => [statusLabel(row.status), row.hasValues && el("small", "only some figures")] },
    {
      title: "Case",
      cell: (row) => [row.point ? caseLink(row.point) : row.caseName, el("small", breakable(row.suiteName))],
      sort: (row) => row.caseName,
    },
    { title: "Variant", cell: (row) => variantLabel(row.variant), sort: (row) => row.variant },
    { title: "Why", style: "prose", cell: (row) => el("bdi", row.reason), sort: (row) => row.reason },
    {
      title: "Commit",
      cell: (row) => (row.run === null ? nothing("Never tried") : hashLabel(machine.commits[row.run])),
      sort: (row) => row.run,
    },
  ];
  return table(controls, "missing", columns, rows);
}

function fileTable(controls, name, files) {
  const columns = [
    { title: "File", style: "prose", cell: ([path]) => el("code", el("bdi", path)) },
    { title: "Why it is left out", style: "prose", cell: ([, reason]) => el("bdi", reason) },
  ];
  return table(controls, name, columns, files, { pageSize: 10 });
}

function damagedCard(controls) {
  return (
    DATA.damaged.length > 0 &&
    card(
      `Damaged files (${DATA.damaged.length})`,
      "Skipped, on any machine",
      fileTable(controls, "damaged", DATA.damaged),
    )
  );
}

function straysCard(controls) {
  const why = DATA.isShallow
    ? "This clone is shallow: git fetch --unshallow brings their commits"
    : "Neither their commits nor their package are on a published branch";
  return (
    DATA.offBranch.length > 0 &&
    card(`Results of other commits (${DATA.offBranch.length})`, why, fileTable(controls, "off-branch", DATA.offBranch))
  );
}
