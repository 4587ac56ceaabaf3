// Any two sets of results, side by side. A side is a machine, an environment and a commit.

const LATEST = "latest";
const COMPARED_KINDS = new Map([
  ["ratio", "Time ÷ the reference's"],
  ["time", "Time"],
  ["memory", "Memory"],
  ["error", "Error"],
  ["compile", "Compile figures"],
]);
const OUTCOMES = new Map([
  ["worse", { title: "Worse", tone: "bad" }],
  ["better", { title: "Better", tone: "good" }],
  ["same", { title: "Within the noise", tone: "" }],
  ["alone", { title: "On one side only", tone: "" }],
]);

/** It takes the masthead's menus, to show them beside those of the base. */
function compareView(machine, controls, machineControls) {
  const [base, head] = chooseSides(machine, controls, machineControls.splice(0));
  const pairs = pairedPoints(base, head);
  const chosen = filterByPoint(controls, pairs, ({ point }) => namesOfPoint(point));
  // Another card or torch has another reference, so a ratio would hide what the reader came to see.
  const fallback = base.machine.name === machine.name && base.machine.torch === machine.torch ? "ratio" : "time";
  const kind = controls.select("by", "Figure", [...COMPARED_KINDS], { fallback });
  const titles = [...OUTCOMES].map(([name, { title }]) => [name, title]);
  const outcome = controls.select("outcome", "Outcome", titles, { all: "All that both sides have" });

  const all = chosen.flatMap((pair) => figuresOf(pair, kind).map((figure) => comparedRow(pair, figure)));
  const counts = grouped(all, (row) => row.outcome);
  const shared = all.filter((row) => row.outcome !== "alone");
  const rows = outcome === null ? shared : (counts.get(outcome) ?? []);
  const pinned = { ...sideFilters(base, "base-"), ...sideFilters(head, ""), by: kind };
  const address = (changes) => addressOf({ ...pinned, ...changes }, withoutPages(controls.accepted));
  const swapped = address({ ...sideFilters(head, "base-"), ...sideFilters(base, "") });
  const outcomeTile = ([name, { title, tone }]) =>
    tile(counts.get(name)?.length ?? 0, tone, title, address({ outcome: name }));
  const none = all.length
    ? empty("No point is on this list. The tiles above lead to the others.")
    : empty("Neither side has this figure of these points.");
  const byCase = rows.length ? comparedTable(controls, rankedRows(rows)) : none;
  const summary = outcome === null && comparedSummary(controls, shared, address);
  return [
    el("div.tiles", [...OUTCOMES].map(outcomeTile)),
    summary && card("By suite", "Geometric mean of the changes, and the two ends", summary),
    card(`By case (${rows.length})`, shareLinks(controls, address, swapped), byCase),
  ];
}

/** The base, and the machine that the page is on. Both open on commits that have something to compare. */
function chooseSides(machine, controls, machineControls) {
  const other = chooseMachine(controls, "base-", machine);
  const baseControls = controls.take();
  // Or it would follow when the reader changes the other side.
  controls.pinned = prefixed("base-", machineFilters(other));
  const commit = (side, name, fallback) => {
    const resolve = (text) => (text === LATEST ? text : commitNamed(side.commits, text)?.short);
    const options = [[LATEST, "The latest of each point"], ...commitOptions(side.commits)];
    const short = controls.select(name, "Commit", options, { fallback: fallback?.short ?? LATEST, resolve });
    return { machine: side, run: short === LATEST ? null : side.commits.findLastIndex((each) => each.short === short) };
  };
  const common = (side, commits) => side.commits.findLast((each) => commits.some(({ hash }) => hash === each.hash));
  const head = commit(machine, "commit", common(machine, other.commits));
  const headControls = [...machineControls, ...controls.take()];
  const own = head.run === null ? [] : [machine.commits[head.run]];
  const base = commit(other, "base-commit", other === machine ? earlierCommit(head) : common(other, own));
  const group = (title, ...members) => el("fieldset.side", { id: `side-${title}` }, el("legend", title), members);
  controls.elements.push(group("Before", baseControls, controls.take()), group("After", headControls));
  return [base, head];
}

/** The nearest one that shares a point with this side. */
function earlierCommit({ machine, run }) {
  const last = run ?? machine.commits.length - 1;
  const before = machine.points
    .filter((point) => point.runs.includes(last))
    .map((point) => point.runs.findLast((each) => each < last) ?? -1);
  return machine.commits[Math.max(-1, ...before)] ?? machine.commits[Math.max(0, last - 1)];
}

function sideFilters({ machine, run }, prefix) {
  return prefixed(prefix, { ...machineFilters(machine), commit: run === null ? LATEST : machine.commits[run].short });
}

function prefixed(prefix, filters) {
  return Object.fromEntries(Object.entries(filters).map(([name, value]) => [prefix + name, value]));
}

/** Each point that either side tried: `{point, ends}`, with a `{machine, point, run}` for each side. */
function pairedPoints(...sides) {
  const keys = unique(sides.flatMap(({ machine }) => [...machine.byKey.keys()]));
  return keys.flatMap((key) => {
    const ends = sides.map(({ machine, run }) => {
      const point = machine.byKey.get(key);
      return { machine, point, run: run ?? point?.latest ?? point?.triedRuns.at(-1) ?? null };
    });
    const tried = ends.findLast(({ point, run }) => point?.triedRuns.includes(run));
    return tried ? [{ point: tried.point, ends }] : [];
  });
}

function valueAt({ point, run }, figure) {
  return point?.reading(figure.name, run) ?? null;
}

function failsAt({ point, run }) {
  return point?.absences.get(run)?.status === "failed";
}

/** Of the times, the best that both sides have, as on a curve. Of another kind, every figure. */
function figuresOf({ point, ends }, kind) {
  const ofKinds = (...kinds) => [...point.suite.figures.values()].filter((figure) => kinds.includes(figure.kind));
  const isHeld = (figure) => ends.some((end) => valueAt(end, figure));
  if (kind !== "ratio" && kind !== "time") return ofKinds(kind).filter(isHeld);
  const figures = ofKinds(kind, "time");
  const best = figures.find((figure) => ends.every((end) => valueAt(end, figure))) ?? figures.find(isHeld);
  return best ? [best] : ends.some(failsAt) ? figures.slice(0, 1) : [];
}

function comparedRow({ point, ends }, figure) {
  const [before, after] = ends.map((end) => valueAt(end, figure));
  const row = { point, ends, figure, factor: null, noise: null, excuse: null };
  if (!before || !after) {
    const outcome = before && failsAt(ends[1]) ? "worse" : after && failsAt(ends[0]) ? "better" : "alone";
    return { ...row, outcome };
  }
  const spread = Math.hypot(...[before, after].map(({ low, high }) => (low < high ? Math.log(high / low) / 2 : 0)));
  const noise = Math.max(figure.floor, Math.expm1(spread));
  const factor = before.value === after.value ? 1 : after.value / before.value;
  const hasMoved = Math.abs(Math.log(factor)) > Math.log1p(noise);
  const excuse = hasMoved ? excuseFor(point, ends, figure, factor) : null;
  return { ...row, factor, noise, excuse, outcome: !hasMoved || excuse ? "same" : factor > 1 ? "worse" : "better" };
}

/** Why a change between two commits is none of theirs. The second rule is `is_host_drift` of `rules.py`. */
function excuseFor(point, ends, figure, factor) {
  if (ends[0].machine.name !== ends[1].machine.name || ends[0].machine.environment !== ends[1].machine.environment)
    return null;
  if (!point.isOurs) return "No commit changes this";
  const [before, after] = ends.map((end) => end.point.value("host_seconds", end.run));
  if (figure.kind !== "ratio" || !before || !after) return null;
  return Math.abs(Math.log(factor)) <= Math.abs(Math.log(after / before / factor)) ? "The host changed" : null;
}

/** Failures lead, and within an outcome the largest change. */
function rankedRows(rows) {
  const size = ({ factor }) => (factor === null ? Infinity : Math.abs(Math.log(factor)));
  const order = [...OUTCOMES.keys()];
  return sortedBy(sortedBy(rows, size, -1), (row) => order.indexOf(row.outcome), 1);
}

/** The link names every default, which would change as results come in. */
function shareLinks(controls, address, swapped) {
  const sorting = { "compared-sort": controls.asked.get("compared-sort") };
  const link = el("a", { id: "share", href: address(sorting) }, "Link to this comparison");
  const copy = async () => {
    await navigator.clipboard.writeText(link.href);
    fill(button, "Copied");
  };
  const button = el("button.small", { id: "copy", click: copy }, "Copy");
  return [link, " ", navigator.clipboard && button, " ", el("a.apart", { href: swapped }, "Swap the sides")];
}

function factorBadge({ factor, outcome }) {
  const { tone } = OUTCOMES.get(outcome);
  if (factor === Infinity) return badge("from 0", tone);
  if (factor !== null) return badge(signedPercent(1, factor), tone);
  return outcome === "alone"
    ? nothing("Only one side has it")
    : badge(STATUS_CHANGES.get(outcome === "worse" ? "failed" : "works"), tone);
}

function comparedTable(controls, rows) {
  const value = (side) => (row) => {
    const { machine, point, run } = row.ends[side];
    const reading = valueAt(row.ends[side], row.figure);
    const { suite, variant } = row.point;
    if (!reading && point?.runs.includes(run) && !point.absences.has(run)) return nothing("Not in this figure");
    if (!reading) return statusBadge(machine.whyMissing(suite, row.point.case.name, variant.name, run));
    const commit = machine.commits[run];
    const href = curveAddress(point, { figure: row.figure.name, commit: commit.short });
    return [
      el("a", { href }, quantity(row.figure, reading.value)),
      el("small", hashLabel(commit)),
      carriedNote(point, run),
    ];
  };
  const noise = ({ factor, noise: width, excuse }) => {
    if (factor === null) return nothing("It takes two values");
    if (!width) return el("span.faint", "None");
    const multiple = Math.abs(Math.log(factor)) / Math.log1p(width);
    const size = Number.isFinite(multiple) ? `${multiple.toFixed(1)}× noise` : null;
    return [`±${percent(width)}`, el("small", excuse ?? (multiple > 1 ? size : "Within it"))];
  };
  const columns = [
    { title: "Case", cell: (row) => caseCell(row.point), sort: (row) => row.point.case.name },
    { title: "Variant", cell: (row) => variantLabel(row.point.variant.name), sort: (row) => row.point.variant.name },
    { title: "Figure", cell: (row) => el("span.faint", row.figure.label) },
    { title: "Before", style: "number", cell: value(0) },
    { title: "After", style: "number", cell: value(1) },
    { title: "Change", style: "number", cell: factorBadge, sort: (row) => row.factor },
    { title: "Noise", style: "number", cell: noise, sort: (row) => row.noise },
  ];
  return table(controls, "compared", columns, rows);
}

function comparedSummary(controls, rows, address) {
  const finite = rows.filter(({ factor }) => factor > 0 && factor < Infinity);
  const groups = [...grouped(finite, ({ point }) => `${point.suite.name} ${point.variant.name}`).values()];
  const mean = (group) => geometricMean(group.map((row) => row.factor));
  const end = (sign) => (group) => {
    const [row] = sortedBy(group, ({ factor }) => factor, sign);
    return [factorBadge(row), el("small", row.point.case.name)];
  };
  const link = ([{ point }]) =>
    el("a", { href: address({ suite: point.suite.name, variant: point.variant.name }) }, breakable(point.suite.name));
  const columns = [
    { title: "Suite", cell: link },
    { title: "Variant", cell: ([{ point }]) => variantLabel(point.variant.name) },
    { title: "Cases", style: "number", cell: (group) => unique(group.map((row) => row.point)).length },
    { title: "Mean", style: "number", cell: (group) => badge(signedPercent(1, mean(group))), sort: mean },
    { title: "Best", style: "number", cell: end(1) },
    { title: "Worst", style: "number", cell: end(-1) },
  ];
  const ranked = sortedBy(groups, (group) => Math.abs(Math.log(mean(group))), -1);
  return (
    groups.length > 0 &&
    2 * groups.length <= finite.length &&
    table(controls, "suites", columns, ranked, { pageSize: 5 })
  );
}
