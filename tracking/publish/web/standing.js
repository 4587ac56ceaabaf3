// Today's speed against each peer. Two points are compared through their ratios to the reference, each timed in the
// same rounds as that reference, so it does not matter that they come from different runs.

const REFERENCE = "reference";
// What a suite calls the kernel that users get. A suite with none of these pins another kernel.
const DEFAULT_VARIANTS = ["default", "hopper", "torch"];
const PEER_NAMES = [...DATA.variants.filter((variant) => variant.peer).map((variant) => variant.name), REFERENCE];

function standingView(machine, controls) {
  const timed = standingPoints(machine);
  if (!timed.length) return card("No times yet", "", noTimes(machine));
  const suite = controls.select("suite", "Suite", unique(timed.map((point) => point.suite.name)), {
    all: "All suites",
  });
  const inSuite = timed.filter((point) => suite === null || point.suite.name === suite);
  const isCase = controls.search(
    "case",
    "Case",
    inSuite.map((point) => point.case.name),
  );
  const variants = [["all", "All variants and peers"], ...unique(inSuite.map((point) => point.variant.name)).sort()];
  const variant = controls.select("variant", "Variant", variants, { all: "Each suite's default variant" });
  const defaults = ofDefaultVariants(inSuite);
  const chosen =
    variant === null && defaults.length
      ? defaults
      : inSuite.filter((point) => [null, "all", point.variant.name].includes(variant));
  const rows = chosen.filter((point) => isCase(point.case.name)).map(standingRow);
  if (!rows.length) return card("Standing", "", noneMatch(machine, "standing"));
  return [
    card(
      "By suite",
      "Geometric mean of the speeds, and the worst of them",
      standingSummary(machine, controls, rows, 12),
    ),
    card("By case", "The latest value of each point", standingTable(controls, rows), standingNotes(rows)),
  ];
}

function noTimes(machine) {
  return empty(
    "Nothing has been timed on this machine. ",
    el("a", { href: viewAddress(machine, "missing") }, "See why"),
  );
}

function standingPoints(machine) {
  const isTimed = (suite) => [...suite.figures.values()].some((figure) => figure.kind === "time");
  return machine.points.filter((point) => point.latest !== null && !point.suite.isLimits && isTimed(point.suite));
}

function ofDefaultVariants(points) {
  const ours = points.filter(
    (point) => point.isOurs && DEFAULT_VARIANTS.some((name) => point.suite.variants.includes(name)),
  );
  return [...grouped(ours, (point) => point.suite).values()].flatMap((own) => {
    const inSets = own.filter((point) => smallestSet(point.suite, point.case.name, point.variant.name));
    const names = inSets.map((point) => point.variant.name);
    // On a card without `hopper`, the next in the suite's order is the default.
    const name = DEFAULT_VARIANTS.slice(0, 2).find((each) => names.includes(each)) ?? names[0];
    // A user's own cases run "default", whatever the suite calls it.
    return own.filter((point) => point.variant.name === (point.beside(name) ? name : "default"));
  });
}

/** `speeds` maps a peer to `{speed, run, label}`. The reference stands under its own name if it does the same work. */
function standingRow(point) {
  const [speeds, ratio, reference] = [new Map(), point.value("ratio"), point.case.reference ?? point.suite.reference];
  if (ratio !== null && reference) {
    for (const name of PEER_NAMES) {
      const peer = point.beside(name);
      if (peer?.value("ratio")) speeds.set(name, { speed: peer.value("ratio") / ratio, run: peer.latest });
    }
    const against = { speed: 1 / ratio, run: point.latest };
    if (point.case.plainerReference) speeds.set(REFERENCE, { ...against, label: `${shortName(reference.label)}†` });
    else if (PEER_NAMES.includes(reference.peer)) speeds.set(reference.peer, against);
    else speeds.set(REFERENCE, { ...against, label: reference.label });
    speeds.delete(point.variant.name);
  }
  const rate = point.value("rate");
  return { point, speeds, share: rate && point.limit ? rate / point.limit.rate : null };
}

function shortName(peer) {
  return peer.replace("FlashAttention-", "FA").replace("compiled FlexAttention", "Flex").replace("compiled ", "");
}

/** Whom these rows face in the reference's column. */
function referenceNames(rows) {
  return unique(rows.map((row) => row.speeds.get(REFERENCE)?.label).filter(Boolean));
}

/** Our curve beside the peer's. */
function versusAddress(point, peers) {
  return curveAddress(point, { variant: [point.variant.name, ...peers.filter((name) => point.beside(name))] });
}

function peerColumns(rows, cell, sort) {
  const [reference, ...others] = referenceNames(rows);
  const titleOf = (name) =>
    name !== REFERENCE ? shortName(VARIANTS.get(name).peer) : others.length ? "others" : reference;
  return PEER_NAMES.filter((name) => rows.some((row) => row.speeds.has(name))).map((name) => ({
    title: `vs ${titleOf(name)}`,
    key: name === REFERENCE ? "vs_reference" : undefined,
    hint: `Speed against ${VARIANTS.get(name)?.peer ?? "a reference that is no peer on this case"}. Above 1 is faster`,
    style: "number",
    cell: (row) => cell(row, name),
    sort: (row) => sort(row, name),
  }));
}

function standingSummary(machine, controls, rows, pageSize) {
  const groups = [...grouped(rows, ({ point }) => `${point.suite.name} ${point.variant.name}`).values()];
  const facing = (group, peer) => group.filter((row) => row.speeds.has(peer));
  const mean = (group, peer) => {
    const speeds = facing(group, peer).map((row) => row.speeds.get(peer).speed);
    return speeds.length ? geometricMean(speeds) : null;
  };
  const versus = (group, peer) => {
    const own = facing(group, peer);
    if (!own.length) return nothing("No case has both");
    const [worst] = sortedBy(own, (row) => row.speeds.get(peer).speed, 1);
    const link = el(
      "a",
      { href: versusAddress(worst.point, [peer]), title: worst.point.case.name },
      own.length > 1 ? `worst ${times(worst.speeds.get(peer).speed)}` : "1 case",
    );
    return [
      speedBadge(mean(group, peer)),
      el("small", link, own.length > 1 && ` of\u00a0${own.length}`),
      peer === REFERENCE && el("small", breakable(referenceNames(own).join(", "))),
    ];
  };
  const suiteLink = ([{ point }]) =>
    el(
      "a",
      { href: viewAddress(machine, "standing", { suite: point.suite.name, variant: point.variant.name }) },
      breakable(point.suite.name),
    );
  const cases = (group) => {
    const failing = group.filter((row) => row.point.fails).length;
    return [group.length, failing > 0 && el("small", el("span.bad", `${failing} failing, left out`))];
  };
  const columns = [
    { title: "Suite", cell: suiteLink },
    { title: "Variant", cell: ([{ point }]) => variantLabel(point.variant.name) },
    { title: "Cases", style: "number", cell: cases },
    ...peerColumns(rows, versus, mean),
    { title: "Best throughput", style: "number", cell: bestThroughput },
    { title: "Measured at", cell: measuredAt },
  ];
  return table(controls, "summary", columns, groups, { pageSize });
}

function bestThroughput(group) {
  const rated = group.filter(({ point }) => point.value("rate"));
  if (!rated.length) return nothing("These cases have no rate");
  // A suite may hold cases that are limited by memory and cases that are not. The commoner unit speaks for it.
  const [commonest] = sortedBy([...grouped(rated, ({ point }) => point.case.unit).values()], (own) => own.length, -1);
  const [best] = sortedBy(commonest, ({ point }) => point.value("rate"), -1);
  return [figureCell(best.point, "rate"), best.share !== null && el("small", `${percent(best.share)} of the limit`)];
}

function measuredAt(group) {
  const runs = unique(group.map(({ point }) => point.latest)).sort((a, b) => a - b);
  const { commits } = group[0].point.machine;
  return [hashLabel(commits[runs[0]]), runs.length > 1 && el("small", "to ", hashLabel(commits[runs.at(-1)]))];
}

function standingTable(controls, rows) {
  const figure = (title, name, hint) => ({
    title,
    hint,
    style: "number",
    cell: ({ point }) => figureCell(point, name),
    sort: ({ point }) => point.value(name),
  });
  const timeOf = (point) => [...point.suite.figures.values()].find((each) => each.kind === "time").name;
  const time = ({ point }) =>
    point.fails
      ? statusBadge(whyNoneToday(point.machine, point.suite, point.case.name, point.variant.name))
      : figureCell(point, timeOf(point));
  const columns = [
    {
      title: "Case",
      cell: ({ point, speeds }) => caseCell(point, versusAddress(point, [...speeds.keys()])),
      sort: ({ point }) => point.case.name,
    },
    {
      title: "Variant",
      cell: ({ point }) => variantLabel(point.variant.name),
      sort: ({ point }) => point.variant.name,
    },
    ...peerColumns(rows, speedCell, (row, peer) => row.speeds.get(peer)?.speed),
    { title: "Time", style: "number", cell: time, sort: ({ point }) => point.value(timeOf(point)) },
    figure("Throughput", "rate"),
    {
      title: "Of the limit",
      hint: "Of the best rate that this machine reached in a plain matmul, copy or read",
      style: "number",
      cell: shareCell,
      sort: (row) => row.share,
    },
    figure("Error", "error", "Relative L2 error against float64"),
    {
      title: "Commit",
      cell: ({ point }) => [hashLabel(point.machine.commits[point.latest]), carriedNote(point, point.latest)],
      sort: ({ point }) => point.latest,
    },
  ];
  return table(controls, "standing", columns, rows);
}

function speedCell({ point, speeds }, peer) {
  const { machine, suite } = point;
  if (speeds.has(peer)) {
    const { speed, run, label } = speeds.get(peer);
    return [
      speedBadge(speed),
      el("small", label ? breakable(label) : run !== point.latest && ["peer at ", hashLabel(machine.commits[run])]),
    ];
  }
  if (point.value("ratio") === null)
    return nothing("Without a ratio to a reference, times from different runs cannot be compared");
  if (!suite.variants.includes(peer) || peer === point.variant.name) return nothing("Not a peer on this case");
  const { status, reason } = whyNoneToday(machine, suite, point.case.name, peer);
  return STATUS_TONES.has(status) ? statusBadge({ status, reason }) : nothing(`${status}: ${reason}`);
}

function shareCell({ point, share }) {
  if (share === null) return nothing("No rate, or no measured limit");
  const { rate, run } = point.limit;
  const bar = el("span");
  bar.style.width = `${Math.min(100, 100 * share)}%`;
  const title = `${point.limit.case}: ${digits(rate)} ${point.case.unit} at ${point.machine.commits[run].short}`;
  return el("span", { title }, percent(share), el("span.meter", bar));
}

function plainerNote(rows) {
  const isNeeded = rows.some((row) => row.point.case.plainerReference && row.speeds.size);
  return (
    isNeeded &&
    note(
      "† The reference runs a plainer call than the case: in bf16, on a contiguous cache, or without a window or another option. It is a yardstick there, and no peer.",
    )
  );
}

function standingNotes(rows) {
  const lacksLimits = rows.some(({ point, share }) => point.value("rate") && share === null);
  return [
    plainerNote(rows),
    lacksLimits &&
      note(
        "A share of the limit is missing where this machine's limit has not been measured. ",
        el("code", "asv run 'HEAD^!' -b limits"),
        " measures it.",
      ),
  ];
}
