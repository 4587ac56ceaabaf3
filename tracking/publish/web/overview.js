// The first view: which commits made something worse, and where the default variant stands.

function overviewView(machine, controls) {
  const counting = machine.changes.filter((change) => change.counts);
  const regressions = counting.filter((change) => change.isWorse);
  const holding = regressions.filter((change) => change.undone === null);
  const failing = machine.points.filter((point) => point.absences.get(point.triedRuns.at(-1))?.status === "failed");
  const slowdowns = holding.filter((change) => change.kind === "time");
  const gains = counting.filter((change) => !change.isWorse && change.kind === "time" && change.undone === null);
  const tile = (count, tone, text, view, filters) =>
    el(
      "a.card.tile",
      { href: viewAddress(machine, view, filters) },
      el(`strong.${count ? tone : "faint"}`, count),
      text,
    );
  const rows = ofDefaultVariants(standingPoints(machine)).map(standingRow);
  const more = (view, text) => el("a", { href: viewAddress(machine, view) }, text);
  return [
    el(
      "div.tiles",
      tile(slowdowns.length, "bad", "Slowdowns that still hold", "changes", { kind: "time" }),
      tile(holding.length - slowdowns.length, "bad", "Other regressions that hold", "changes"),
      tile(gains.length, "good", "Speed-ups that still hold", "changes", { kind: "time" }),
      tile(failing.length, "bad", "Failing points", "missing", { status: "failed" }),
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

/** A row for each commit, with its highest-ranked regression. */
function culpritTable(machine, controls, regressions) {
  if (machine.commits.length < 2) return onlyOneCommit();
  if (!regressions.length)
    return empty(
      `None: nothing got worse by more than the noise in ${counted(machine.commits.length, "measured commit")}.`,
    );
  const where = ([worst, ...others]) => {
    const address = viewAddress(machine, "changes", { commit: machine.commits[worst.run].short });
    return [
      caseLink(worst.point, changeAddress(worst)),
      el(
        "small",
        worst.point.suite.name,
        others.length > 0 && [", ", el("a", { href: address }, `and ${others.length} more`)],
      ),
    ];
  };
  const columns = [
    { title: "Commit", style: "prose", cell: ([worst]) => culprit(worst) },
    { title: "Worst change", cell: ([worst]) => [changeBadge(worst), el("small", changeDetail(worst))] },
    { title: "Case", cell: where },
    { title: "Variant", cell: ([worst]) => variantLabel(worst.point.variant.name) },
    { title: "Against the noise", cell: ([worst]) => againstNoise(worst) },
    { title: "Since then", cell: ([worst]) => sinceThen(worst) },
  ];
  const attributes = ([worst]) => ({ "data-commit": machine.commits[worst.run].hash });
  return table(controls, "culprits", columns, [...grouped(regressions, (change) => change.run).values()], {
    pageSize: 6,
    attributes,
  });
}

function otherMachines(current) {
  const line = (machine) => {
    const count = machine.changes.filter((change) => change.counts && change.isWorse && change.undone === null).length;
    const link = el("a", { href: viewAddress(machine, "overview") }, `${machine.name}, ${machine.environment}`);
    return el(
      "li",
      link,
      `: ${counted(machine.commits.length, "commit")}, `,
      el(count ? "span.bad" : "span", counted(count, "regression")),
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
