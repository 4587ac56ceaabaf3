// The data that `dashboard.py` wrote, linked up. A run is an index into one machine's measured commits, oldest first.

const DATA = JSON.parse(byId("data").textContent);
// Each branch has its own stretch of these, oldest first.
const COMMITS = DATA.commits.map(([hash, subject, date], index) => ({
  hash,
  short: hash.slice(0, 8),
  subject,
  date,
  index,
  tags: DATA.tags[hash] ?? [],
}));
const BRANCHES = unique(DATA.machines.map((machine) => machine.branch));
const VARIANTS = byName(DATA.variants);
const SUITES = byName(
  DATA.suites.map((suite) => ({ ...suite, cases: byName(suite.cases), figures: byName(suite.figures) })),
);

function byName(items) {
  return new Map(items.map((item) => [item.name, item]));
}

function unique(items) {
  return [...new Set(items)];
}

function grouped(items, keyOf) {
  const groups = new Map();
  for (const item of items) {
    const key = keyOf(item);
    if (!groups.has(key)) groups.set(key, []);
    groups.get(key).push(item);
  }
  return groups;
}

function geometricMean(values) {
  return Math.exp(values.reduce((sum, value) => sum + Math.log(value), 0) / values.length);
}

/** One case and one variant on one machine. */
class Point {
  constructor(machine, stored) {
    const [suite, caseName, variant] = stored.key;
    this.machine = machine;
    this.suite = SUITES.get(suite);
    this.case = this.suite.cases.get(caseName);
    this.variant = VARIANTS.get(variant);
    this.runs = stored.runs;
    this.latest = stored.latest;
    this.limit = stored.limit;
    this.carried = new Map(stored.carried);
    this.figures = new Map(Object.entries(stored.figures));
    this.absences = new Map(
      stored.absences.map(([run, status, reason]) => [run, { status, reason: DATA.reasons[reason] }]),
    );
  }

  get isOurs() {
    return !this.variant.peer && !this.suite.isLimits;
  }

  get triedRuns() {
    return unique([...this.runs, ...this.absences.keys()]).sort((a, b) => a - b);
  }

  get fails() {
    return this.absences.get(this.latest)?.status === "failed";
  }

  has(figure) {
    return figure === "rate" ? Boolean(this.case.work) && this.has("seconds") : this.figures.has(figure);
  }

  /** `{value, low, high}` or null. Without an interval, `low` and `high` are the value. */
  reading(figure, run = this.latest) {
    if (figure === "rate") {
      const [seconds, work] = [this.reading("seconds", run), this.case.work];
      return seconds && work
        ? { value: work / seconds.value, low: work / seconds.high, high: work / seconds.low }
        : null;
    }
    this.positions ??= new Map(this.runs.map((each, position) => [each, position]));
    const [value, below, above] = (this.figures.get(figure) ?? []).map((column) => column[this.positions.get(run)]);
    if (value === null || value === undefined) return null;
    return { value, low: value * Math.max(1 - (below ?? 0) / 1e4, 1e-4), high: value * (1 + (above ?? 0) / 1e4) };
  }

  value(figure, run = this.latest) {
    return this.reading(figure, run)?.value ?? null;
  }

  beside(variant) {
    return this.machine.point(this.suite.name, this.case.name, variant);
  }
}

/** One machine with one environment, on one branch. Only its results share a curve. */
class Machine {
  constructor(stored) {
    this.name = stored.name;
    this.environment = stored.environment;
    this.branch = stored.branch;
    this.torch = stored.torch;
    this.devices = stored.devices;
    this.setup = stored.setup;
    this.commits = stored.runs.map((index) => COMMITS[index]);
    this.outdated = new Map(stored.outdated);
    this.points = stored.points.map((point) => new Point(this, point));
    this.byKey = new Map(this.points.map((point, index) => [stored.points[index].key.join("\n"), point]));
    this.changes = stored.changes.map((change) => {
      const point = this.points[change.point];
      const counts = change.verdict === "real" || change.verdict === "gradual";
      const holds = counts && change.undone === null;
      const isOpen = holds && change.isWorse && change.accepted === null;
      const suspects = change.suspects.map((index) => COMMITS[index]);
      return { ...change, point, counts, holds, isOpen, suspects, figure: point.suite.figures.get(change.figure) };
    });
  }

  point(suite, caseName, variant) {
    return this.byKey.get([suite, caseName, variant].join("\n"));
  }

  /** Why a point has no value at a run: `{status, reason}`. A run of null asks why it has none at all. */
  whyMissing(suite, caseName, variant, run) {
    const absence = this.point(suite.name, caseName, variant)?.absences.get(run);
    if (absence)
      return { status: absence.status, reason: absence.reason || "The notes beside the results give no reason." };
    const outdated = run === null ? [...this.outdated.values()] : [this.outdated.get(run) ?? []];
    const set = smallestSet(suite, caseName, variant);
    if (!set) return { status: "not in the set", reason: "No set holds this point, so it is run only when named." };
    if (outdated.some((names) => names.includes(suite.name))) {
      return {
        status: "other version",
        reason: "The suite was run in another version, whose values cannot be compared with today's.",
      };
    }
    if (set !== DATA.sets[0])
      return {
        status: "not in the set",
        reason: `Not in the ${DATA.sets[0]} set. ATTNKERN_BENCH_SET=${set} measures it.`,
      };
    return {
      status: "not measured",
      reason: `In the ${set} set, but the run was filtered, was stopped, or is older than the case.`,
    };
  }
}

function smallestSet(suite, caseName, variant) {
  suite.rows ??= new Map([...suite.cases.keys()].map((name, row) => [name, row]));
  return DATA.sets[
    suite.smallestSets[suite.rows.get(caseName) * suite.variants.length + suite.variants.indexOf(variant)]
  ];
}

/** A suite's figure, or the rate that is derived from a case's seconds. */
function figureOf(suite, case_, name) {
  return name === "rate" ? { name, label: "Throughput", unit: case_.unit, kind: "rate" } : suite.figures.get(name);
}

const MACHINES = DATA.machines.map((stored) => new Machine(stored));
