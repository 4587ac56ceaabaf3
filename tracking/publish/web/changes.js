// Regressions and gains, in the order that `regressions.py` ranked them.

const KIND_NAMES = new Map([
  ["status", "Failures"],
  ["time", "Time"],
  ["memory", "Memory"],
  ["error", "Error"],
  ["compile", "Compile figures"],
  ["other", "All but time"],
]);
const STATUS_CHANGES = new Map([
  ["failed", "now fails"],
  ["skipped", "now skipped"],
  ["works", "works again"],
]);

// What the overview's tiles count.
const LISTS = new Map([
  ["open", "Open regressions"],
  ["accepted", "Accepted regressions"],
  ["gains", "Gains that still hold"],
]);

function isOnList(change, list) {
  return { open: change.isOpen, accepted: change.accepted !== null, gains: change.holds && !change.isWorse }[list];
}

function isOfKind(change, kind) {
  return kind === null || (kind === "other" ? change.kind !== "time" : change.kind === kind);
}

function changesView(machine, controls) {
  const ours = machine.points.filter((point) => point.isOurs);
  const points = new Set(filterByPoint(controls, ours, namesOfPoint));
  const kind = controls.select("kind", "Figure", [...KIND_NAMES], { all: "All figures" });
  const list = controls.select("list", "List", [...LISTS], { all: "All changes" });
  const isBlamed = chooseBlame(machine, controls);
  if (machine.commits.length < 2) return card("No changes yet", "", onlyOneCommit());

  const changes = machine.changes.filter(
    (change) =>
      points.has(change.point) &&
      isOfKind(change, kind) &&
      (list === null || isOnList(change, list)) &&
      (isBlamed === null || isBlamed(change)),
  );
  const isFiltered = points.size < ours.length || [kind, list, isBlamed].some((filter) => filter !== null);
  const section = (name, title, rows, aside) => {
    const none = empty(
      `None ${isFiltered ? "with these filters" : `in ${counted(machine.commits.length, "measured commit")}`}.`,
    );
    const content = rows.length ? changeTable(controls, name, rows) : none;
    return card(`${title} (${rows.length})`, aside, content);
  };
  const counting = changes.filter((change) => change.counts);
  const accepted = counting.filter((change) => change.accepted !== null);
  return [
    [null, "open"].includes(list) &&
      section(
        "regressions",
        "Regressions",
        counting.filter((change) => change.isWorse && change.accepted === null),
        "Those that still hold come first: failures, then times, then other figures",
      ),
    (list === "accepted" || accepted.length > 0) &&
      section("accepted", "Accepted", accepted, ["Meant, for the reasons in ", el("code", DATA.acceptedFile)]),
    list === null &&
      timeline(
        machine,
        counting.filter((change) => change.kind === "time"),
      ),
    [null, "gains"].includes(list) &&
      section(
        "gains",
        "Gains",
        counting.filter((change) => !change.isWorse),
        "",
      ),
    list === null &&
      section(
        "dismissed",
        "Not counted",
        changes.filter((change) => !change.counts),
        "Steps that another host could cause, or that the reference made",
      ),
  ];
}

function onlyOneCommit() {
  return empty(
    "A change needs two measured commits, and this machine has one. Measure more with ",
    el("code", "asv run HEAD~5..HEAD"),
    ".",
  );
}

function changeTable(controls, name, changes, pageSize = name === "regressions" ? 25 : 10) {
  const columns = [
    { title: "Change", cell: (change) => [changeBadge(change), el("small", changeDetail(change))] },
    {
      title: "Case",
      cell: (change) => caseCell(change.point, changeAddress(change)),
      sort: (change) => change.point.case.name,
    },
    {
      title: "Variant",
      cell: (change) => variantLabel(change.point.variant.name),
      sort: (change) => change.point.variant.name,
    },
    { title: "Commit", style: "prose", cell: blameCell, sort: (change) => change.run },
    ...differencesColumns(changes),
    { title: "Against the noise", cell: againstNoise },
    name === "accepted"
      ? { title: "Reason", style: "prose", cell: (change) => el("bdi", change.accepted) }
      : { title: "Since then", cell: sinceThen },
  ];
  return table(controls, name, columns, changes, { pageSize, attributes: blameAttributes });
}

function changeBadge(change) {
  const tone = !change.counts ? "" : change.isWorse ? "bad" : "good";
  if (change.kind === "status") return badge(STATUS_CHANGES.get(change.status), tone);
  const noun = change.kind === "compile" ? change.figure.name.replaceAll("_", " ") : change.kind;
  return badge(`${signedPercent(change.before, change.after)} ${noun}`, tone);
}

function changeDetail({ kind, point, run, figure, before, after }) {
  if (kind === "status") {
    const reason = point.absences.get(run)?.reason ?? "";
    return reason.length > 48
      ? el("details.why", el("summary", clipped(reason, 32)), el("small", el("bdi", reason)))
      : reason;
  }
  return [`${figure.label}: `, el("span.whole", `${quantity(figure, before)} → ${quantity(figure, after)}`)];
}

function againstNoise({ kind, verdict, before, after, noise, figure }) {
  if (kind === "status") return nothing("A failure is no measurement");
  if (kind !== "time") return el("span.faint", "None in this figure");
  if (verdict === "reference") return ["The reference moved", el("small", "and the variant did not")];
  if (verdict === "host") return ["The host changed", el("small", "SDPA's own time moved more")];
  const multiple = Math.abs(Math.log(after / before)) / Math.log1p(noise);
  const remarks = [
    `±${percent(noise)}`,
    verdict === "gradual" && "in small steps",
    figure.kind === "time" && "no reference",
  ];
  const text = verdict === "noise" ? "Within it" : `${multiple.toFixed(1)}× noise`;
  return [el("span.whole", text), el("small", remarks.filter(Boolean).join(", "))];
}

function sinceThen({ point, undone, counts, accepted }) {
  if (!counts) return nothing("Not counted");
  const { commits } = point.machine;
  if (undone !== null) return [el("span.faint", "Undone"), el("small", "by ", hashLabel(commits[undone]))];
  if (accepted !== null) return statusBadge({ status: "accepted", reason: accepted });
  return [el("span.whole", "Still holds"), el("small", "at ", hashLabel(commits[point.triedRuns.at(-1)]))];
}

/** Each step in time as a mark above or below its commit. */
function timeline(machine, changes) {
  if (!changes.length) return null;
  const { settings, placeOf, labelHeight } = commitAxis(machine.commits);
  const traces = [...grouped(changes, (change) => change.point.variant)].map(([variant, own]) => ({
    ...lineStyle(variant),
    mode: "markers",
    marker: {
      color: variant.colour,
      size: 11,
      opacity: 0.85,
      symbol: own.map((change) => (change.isWorse ? "triangle-up" : "triangle-down")),
    },
    x: own.map((change) => placeOf(machine.commits[change.run])),
    y: own.map((change) => 100 * (change.after / change.before - 1)),
    customdata: own.map(changeAddress),
    hovertext: own.map((change) =>
      hoverText(
        `${signedPercent(change.before, change.after)} time: ${variant.name}`,
        `${change.point.suite.name} ${change.point.case.name}`,
        blameText(change),
      ),
    ),
  }));
  const yaxis = axis("Change in time", {
    ticksuffix: "%",
    rangemode: "tozero",
    zeroline: true,
    zerolinecolor: themeColour("faint"),
  });
  const legend = { orientation: "h", x: 0, y: 1, yanchor: "bottom" };
  const layout = { xaxis: settings, yaxis, shapes: tagLines(machine.commits), showlegend: true, legend };
  return card(
    "Steps in time",
    "Above the line is slower. Click a mark for its curve",
    chart("Steps in time by commit", traces, layout, 300 + labelHeight),
  );
}
