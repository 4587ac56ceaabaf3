// The cells and columns that several views share.

const STATUS_TONES = new Map([
  ["failed", "bad"],
  ["skipped", "warn"],
]);

function variantLabel(name) {
  const { colour, peer } = VARIANTS.get(name);
  const swatch = el(peer ? "span.swatch.peer" : "span.swatch");
  swatch.style.background = colour;
  return [swatch, name];
}

function hashLabel(commit) {
  return el("code", { title: `${commit.subject}\n${day(commit.date)}` }, commit.short);
}

/** <bdi> keeps a subject that is written from right to left from reordering what stands beside it. */
function commitLabel(commit) {
  return [hashLabel(commit), " ", el("bdi", clipped(commit.subject, 200))];
}

function caseLink(point, address = curveAddress(point)) {
  return el("a", { href: address, title: point.case.shape }, point.case.name);
}

function statusBadge({ status, reason }) {
  const element = badge(status, STATUS_TONES.get(status) ?? "faint");
  element.title = reason;
  return element;
}

function nothing(why) {
  return el("span.faint.nothing", { title: why }, DASH);
}

/** Higher is faster. Within a few per cent it is a tie, and has no colour. */
function speedBadge(speed) {
  return badge(times(speed), speed > 1.025 ? "good" : speed < 1 / 1.025 ? "bad" : "");
}

/** Today's value of a figure. */
function figureCell(point, name) {
  const value = point?.value(name) ?? null;
  return value === null ? nothing("Not measured") : quantity(figureOf(point.suite, point.case, name), value);
}

/** Today's outcome of a point that may never have been tried. */
function whyNoneToday(machine, suite, caseName, variant) {
  const run = machine.point(suite.name, caseName, variant)?.triedRuns.at(-1) ?? null;
  return { ...machine.whyMissing(suite, caseName, variant, run), run };
}

/** Filters of suite, case and variant over things that each have a point's names. Gives the things that pass. */
function filterByPoint(controls, things, namesOf) {
  const suites = new Set(things.map((thing) => namesOf(thing)[0]));
  const suite = controls.select(
    "suite",
    "Suite",
    [...SUITES.keys()].filter((name) => suites.has(name)),
    { all: "All suites" },
  );
  const inSuite = things.filter((thing) => suite === null || namesOf(thing)[0] === suite);
  const isCase = controls.search(
    "case",
    "Case",
    inSuite.map((thing) => namesOf(thing)[1]),
  );
  const variants = unique(inSuite.map((thing) => namesOf(thing)[2])).sort();
  const variant = controls.select("variant", "Variant", variants, { all: "All variants" });
  return inSuite.filter((thing) => isCase(namesOf(thing)[1]) && (variant === null || namesOf(thing)[2] === variant));
}

function namesOfPoint(point) {
  return [point.suite.name, point.case.name, point.variant.name];
}

function noneMatch(machine, view) {
  return empty("Nothing matches these filters. ", el("a", { href: viewAddress(machine, view) }, "Clear them"));
}
