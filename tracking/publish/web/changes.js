// Regressions and gains, in the order that `regressions.py` ranked them.

const KIND_NAMES = new Map([
  ["status", "Failures"],
  ["time", "Time"],
  ["memory", "Memory"],
  ["error", "Error"],
  ["compile", "Compile figures"],
]);
const STATUS_CHANGES = new Map([
  ["failed", "now fails"],
  ["skipped", "now skipped"],
  ["works", "works again"],
]);

function changesView(machine, controls) {
  const ours = machine.points.filter((point) => point.isOurs);
  const points = new Set(filterByPoint(controls, ours, namesOfPoint));
  const kind = controls.select("kind", "Figure", [...KIND_NAMES], { all: "All figures" });
  const run = controls.commit(machine, "Commit", [...machine.commits.keys()], "All commits");
  if (machine.commits.length < 2) return card("No changes yet", "", onlyOneCommit());

  const changes = machine.changes.filter(
    (change) =>
      points.has(change.point) && (kind === null || change.kind === kind) && (run === null || change.run === run),
  );
  const isFiltered = points.size < ours.length || kind !== null || run !== null;
  const section = (name, title, rows, aside) => {
    const none = empty(
      `None ${isFiltered ? "with these filters" : `in ${counted(machine.commits.length, "measured commit")}`}.`,
    );
    const content = rows.length ? changeTable(controls, name, rows) : none;
    return card(`${title} (${rows.length})`, aside, content);
  };
  const counting = changes.filter((change) => change.counts);
  return [
    section(
      "regressions",
      "Regressions",
      counting.filter((change) => change.isWorse),
      "Those that still hold come first: failures, then times, then other figures",
    ),
    timeline(
      machine,
      counting.filter((change) => change.kind === "time"),
    ),
    section(
      "gains",
      "Gains",
      counting.filter((change) => !change.isWorse),
      "",
    ),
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
      cell: (change) => [caseLink(change.point, changeAddress(change)), el("small", change.point.suite.name)],
      sort: (change) => change.point.case.name,
    },
    {
      title: "Variant",
      cell: (change) => variantLabel(change.point.variant.name),
      sort: (change) => change.point.variant.name,
    },
    { title: "Commit", style: "prose", cell: culprit, sort: (change) => change.run },
    { title: "Against the noise", cell: againstNoise },
    { title: "Since then", cell: sinceThen },
  ];
  const attributes = (change) => ({ "data-commit": change.point.machine.commits[change.run].hash });
  return table(controls, name, columns, changes, { pageSize, attributes });
}

function changeBadge(change) {
  const tone = !change.counts ? "" : change.isWorse ? "bad" : "good";
  if (change.kind === "status") return badge(STATUS_CHANGES.get(change.status), tone);
  const noun = change.kind === "compile" ? change.figure.name.replaceAll("_", " ") : change.kind;
  return badge(`${signedPercent(change.before, change.after)} ${noun}`, tone);
}

function changeDetail({ kind, point, run, figure, before, after }) {
  if (kind === "status")
    return el("span", { title: point.absences.get(run)?.reason }, clipped(point.absences.get(run)?.reason ?? "", 48));
  return `${figure.label}: ${quantity(figure, before)} → ${quantity(figure, after)}`;
}

/** The commit, or all those since the point was last measured. */
function culprit({ point, since, run }) {
  const [old, found] = [point.machine.commits[since], point.machine.commits[run]];
  const count = found.index - old.index;
  if (count === 1) return commitLabel(found);
  const list = el("ul");
  const toggle = () =>
    fill(
      list,
      COMMITS.slice(old.index + 1, found.index + 1)
        .reverse()
        .map((commit) => el("li", commitLabel(commit))),
    );
  return [
    commitLabel(found),
    el(
      "details",
      { toggle },
      el("summary", `or another of the ${count} commits in ${old.short}..${found.short}`),
      list,
    ),
  ];
}

function againstNoise({ kind, verdict, before, after, noise, figure }) {
  if (kind === "status") return nothing("A failure is no measurement");
  if (kind !== "time") return el("span.faint", "None in this figure");
  if (verdict === "reference") return ["The reference moved", el("small", "and the variant did not")];
  if (verdict === "host") return ["The host changed", el("small", "SDPA's own time moved more")];
  const multiple = Math.abs(Math.log(after / before)) / Math.log1p(noise);
  const remarks = [
    `noise ±${percent(noise)}`,
    verdict === "gradual" && "in small steps",
    figure.kind === "time" && "no reference",
  ];
  const text = verdict === "noise" ? "Within it" : `${multiple.toFixed(1)}× the noise`;
  return [text, el("small", remarks.filter(Boolean).join(", "))];
}

function sinceThen({ point, undone, counts }) {
  if (!counts) return nothing("Not counted");
  const { commits } = point.machine;
  if (undone !== null) return [el("span.faint", "Undone"), el("small", "by ", hashLabel(commits[undone]))];
  return ["Still holds", el("small", "at ", hashLabel(commits[point.triedRuns.at(-1)]))];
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
    hovertext: own.map(({ point, run, before, after }) => {
      const { short, subject } = machine.commits[run];
      return hoverText(
        `${signedPercent(before, after)} time: ${variant.name}`,
        `${point.suite.name} ${point.case.name}`,
        `${short} ${subject}`,
      );
    }),
  }));
  const yaxis = axis("Change in time", {
    ticksuffix: "%",
    rangemode: "tozero",
    zeroline: true,
    zerolinecolor: themeColour("faint"),
  });
  const legend = { orientation: "h", x: 0, y: 1, yanchor: "bottom" };
  const layout = { xaxis: settings, yaxis, showlegend: true, legend };
  return card(
    "Steps in time",
    "Above the line is slower. Click a mark for its curve",
    chart("Steps in time by commit", traces, layout, 300 + labelHeight),
  );
}
