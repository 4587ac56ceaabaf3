// The cells and columns that several views share.

const STATUS_TONES = new Map([
  ["failed", "bad"],
  ["skipped", "warn"],
  ["accepted", "warn"],
]);

function variantLabel(name) {
  const { colour, peer } = VARIANTS.get(name);
  const swatch = el(peer ? "span.swatch.peer" : "span.swatch");
  swatch.style.background = colour;
  return el("span.variant", swatch, el("span", breakable(name)));
}

function hashLabel(commit) {
  return el("code", { title: `${commit.subject}\n${day(commit.date)}` }, commit.short);
}

/** <bdi> keeps a subject that is written from right to left from reordering what stands beside it. */
function commitLabel(commit) {
  const tags = commit.tags.map((tag) => [el("bdi.tag", tag), " "]);
  return [hashLabel(commit), " ", tags, el("bdi", clipped(commit.subject, 200))];
}

function caseLink(point, address = curveAddress(point)) {
  return el("a", { href: address, title: point.case.shape }, point.case.name);
}

function caseCell(point, address) {
  return [caseLink(point, address), el("small", breakable(point.suite.name))];
}

/** A click, a tap or a key opens the reason. */
function statusBadge({ status, reason }) {
  return el("details.why", el("summary", { title: reason }, statusLabel(status)), el("small", el("bdi", reason)));
}

function statusLabel(status) {
  return badge(status, STATUS_TONES.get(status) ?? "faint");
}

function tile(count, tone, text, href) {
  return el("a.card.tile", { href }, el(`strong.${count ? tone : "faint"}`, count.toLocaleString("en-US")), text);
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

/** Menus of the branch, if there are several, the machine and the environment. They open on those of `near`. */
function chooseMachine(controls, prefix = "", near = null) {
  let left = MACHINES;
  const narrow = (name, label, valueOf, textOf = (value) => value) => {
    const values = unique(left.map(valueOf));
    const fallback = near && values.includes(valueOf(near)) ? valueOf(near) : undefined;
    const options = values.map((value) => [value, textOf(value)]);
    const chosen = controls.select(prefix + name, label, options, { fallback });
    left = left.filter((machine) => valueOf(machine) === chosen);
  };
  if (BRANCHES.length > 1) narrow("branch", "Branch", (machine) => machine.branch);
  narrow("machine", "Machine", (machine) => machine.name);
  narrow("environment", "Environment", (machine) => machine.environment, shortEnvironment);
  return left[0];
}

function shortEnvironment(name) {
  return name.replace(/^checkout-/, "");
}

function carriedNote(point, run) {
  const source = point.carried.get(run);
  return source && el("small.carried", "carried from ", el("code", source));
}
