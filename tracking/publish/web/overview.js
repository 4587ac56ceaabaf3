// The first view: which commits made something worse, and where the default variant stands.

function overviewView(machine, controls) {
  const regressions = machine.changes.filter((change) => change.counts && change.isWorse && change.accepted === null);
  const failing = machine.points.filter((point) => point.absences.get(point.triedRuns.at(-1))?.status === "failed");
  const listTile = (list, kind, tone, text) => {
    const { length } = machine.changes.filter((change) => isOnList(change, list) && isOfKind(change, kind));
    return tile(length, tone, text, viewAddress(machine, "changes", { list, kind }));
  };
  const rows = ofDefaultVariants(standingPoints(machine)).map(standingRow);
  const more = (view, text) => el("a", { href: viewAddress(machine, view) }, text);
  return [
    el(
      "div.tiles",
      listTile("open", "time", "bad", "Open slowdowns"),
      listTile("open", "other", "bad", "Other open regressions"),
      listTile("accepted", null, "warn", "Accepted regressions"),
      listTile("gains", "time", "good", "Speed-ups that still hold"),
      tile(failing.length, "bad", "Failing points", viewAddress(machine, "missing", { status: "failed" })),
    ),
    card(
      "Commits that made something worse",
      more("changes", "All regressions and gains"),
      culpritTable(machine, controls, regressions),
    ),
    card(
      "The default variant against peers",
      ["Geometric mean of the speeds; above 1 is faster. ", more("standing", "Every case")],
      rows.length ? [standingSummary(machine, controls, rows, 40), plainerNote(rows)] : noTimes(machine),
    ),
    otherMachines(machine),
  ];
}

/** A row for each commit or range, with its highest-ranked regression. */
function culpritTable(machine, controls, regressions) {
  if (machine.commits.length < 2) return onlyOneCommit();
  if (!regressions.length)
    return empty(
      `None: in ${counted(machine.commits.length, "measured commit")}, nothing got worse by more than the noise`,
      machine.changes.some((change) => change.accepted !== null) ? " but what was accepted." : ".",
    );
  const where = ([worst, ...others]) => {
    const address = viewAddress(machine, "changes", { commit: blameName(worst) });
    return [
      caseLink(worst.point, changeAddress(worst)),
      el(
        "small",
        breakable(worst.point.suite.name),
        others.length > 0 && [", ", el("a", { href: address }, `and ${others.length} more`)],
      ),
    ];
  };
  const groups = [...grouped(regressions, (change) => blameName(change)).values()];
  const columns = [
    { title: "Commit", style: "prose", cell: ([worst]) => blameCell(worst) },
    { title: "Worst change", cell: ([worst]) => [changeBadge(worst), el("small", changeDetail(worst))] },
    { title: "Case", cell: where },
    { title: "Variant", cell: ([worst]) => variantLabel(worst.point.variant.name) },
    ...differencesColumns(
      groups.map(([worst]) => worst),
      ([worst]) => worst,
    ),
    { title: "Against the noise", cell: ([worst]) => againstNoise(worst) },
    { title: "Since then", cell: ([worst]) => sinceThen(worst) },
  ];
  return table(controls, "culprits", columns, groups, { pageSize: 6, attributes: ([worst]) => blameAttributes(worst) });
}

function otherMachines(current) {
  const line = (machine) => {
    const count = machine.changes.filter((change) => change.isOpen).length;
    const name = [BRANCHES.length > 1 && machine.branch, machine.name, shortEnvironment(machine.environment)];
    const base = sideFilters({ machine, run: null }, "base-");
    return el(
      "li",
      el("a", { href: viewAddress(machine, "overview") }, name.filter(Boolean).join(", ")),
      `: ${counted(machine.commits.length, "commit")}, `,
      el(count ? "span.bad" : "span", counted(count, "open regression")),
      ". ",
      el("a", { href: viewAddress(current, "compare", { ...base, commit: LATEST }) }, "Compare"),
    );
  };
  return (
    MACHINES.length > 1 &&
    card(
      "Other machines and environments",
      "",
      el("ul.machines", MACHINES.filter((machine) => machine !== current).map(line)),
    )
  );
}
