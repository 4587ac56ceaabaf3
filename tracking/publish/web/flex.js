// FlexAttention run eagerly against the same compiled by inductor.

const FLEX_VARIANTS = ["flex_eager", "flex_inductor"];
const MOST_BARS = 40;

function flexView(machine, controls) {
  const hasBoth = (suite) => FLEX_VARIANTS.every((name) => suite.variants.includes(name));
  const tried = machine.points.filter((point) => FLEX_VARIANTS.includes(point.variant.name) && hasBoth(point.suite));
  if (!tried.length)
    return card(
      "No Flex results yet",
      "",
      flexHint("Neither flex_eager nor flex_inductor has been measured on this machine. "),
    );
  const suite = controls.suite(tried);
  const all = unique(tried.filter((point) => point.suite === suite).map((point) => point.case)).map((case_) =>
    flexRow(machine, suite, case_),
  );
  const familyOf = (row) => row.case.family ?? row.case.name;
  const families = unique(all.map(familyOf));
  const asked = all.find(controls.askedCase(all));
  const fallback = asked ? familyOf(asked) : all.length > MOST_BARS / 2 ? families[0] : "all";
  const family = controls.select("family", "Cases", [["all", "All cases"], ...families], { fallback, drops: ["case"] });
  const rows = all.filter((row) => ["all", familyOf(row)].includes(family));

  const speedUps = rows.map((row) => row.speedUp).filter(Boolean);
  const summary =
    speedUps.length > 0 &&
    `Geometric mean ${times(geometricMean(speedUps))}, least ${times(Math.min(...speedUps))}, over ${counted(speedUps.length, "case")}`;
  const speedUp = speedUps.length ? speedUpChart(rows) : flexHint("No case here has both variants. ");
  const charts = el(
    "div.pair",
    card("Throughput", "", flexRateChart(rows)),
    card("Speed-up of inductor", summary, speedUp),
  );
  return [
    rows.length <= MOST_BARS && charts,
    card(
      "By case",
      rows.length > MOST_BARS && [summary, ". Choose fewer cases for charts"],
      flexTable(machine, controls, suite, rows),
    ),
  ];
}

function flexHint(why) {
  return empty(
    why,
    el("code", `ATTNKERN_BENCH_SET=${DATA.sets.at(-1)} asv run 'HEAD^!' -b 'flex_(eager|inductor)'`),
    " measures both.",
  );
}

function flexRow(machine, suite, case_) {
  const points = FLEX_VARIANTS.map((name) => machine.point(suite.name, case_.name, name));
  const [eager, inductor] = points.map((point) => point?.value("ratio"));
  return { suite, case: case_, points, speedUp: eager && inductor ? eager / inductor : null };
}

/** Within one family the length says enough. */
function flexAxis(rows) {
  const isOneFamily = rows.every((row) => row.case.family && row.case.family === rows[0].case.family);
  const placeOf = (row) => plain(isOneFamily ? String(row.case.length) : row.case.name);
  const settings = {
    type: "category",
    categoryorder: "array",
    categoryarray: rows.map(placeOf),
    range: [-0.5, rows.length - 0.5],
    showgrid: false,
  };
  return { xaxis: axis(isOneFamily ? `Length in tokens, ${rows[0].case.family}` : "", settings), placeOf };
}

function bars(variant, rows, placeOf, valueOf, textOf) {
  return {
    type: "bar",
    name: variant,
    marker: { color: VARIANTS.get(variant).colour },
    x: rows.map(placeOf),
    y: rows.map(valueOf),
    text: rows.map((row) => textOf(valueOf(row))),
    textposition: "outside",
    cliponaxis: false,
    hoverinfo: "text",
    hovertext: rows.map((row) => hoverText(`${variant}: ${textOf(valueOf(row))}`, row.case.name, row.case.shape)),
  };
}

function flexRateChart(rows) {
  const { xaxis, placeOf } = flexAxis(rows);
  const traces = FLEX_VARIANTS.map((variant, side) => {
    const rateOf = (row) => row.points[side]?.value("rate");
    return bars(variant, rows.filter(rateOf), placeOf, rateOf, digits);
  });
  if (!traces.some((trace) => trace.x.length)) return empty("Neither variant has a time here. The table says why.");
  const legend = { orientation: "h", x: 0, y: 1, yanchor: "bottom" };
  return chart(
    `${rows[0].suite.name}: throughput of eager and inductor`,
    traces,
    { xaxis, yaxis: axis(rows[0].case.unit ?? ""), showlegend: true, legend },
    360,
  );
}

function speedUpChart(rows) {
  const { xaxis, placeOf } = flexAxis(rows);
  const trace = bars(
    "flex_inductor",
    rows.filter((row) => row.speedUp),
    placeOf,
    (row) => row.speedUp,
    times,
  );
  return chart(
    `${rows[0].suite.name}: speed-up of inductor over eager`,
    [trace],
    { xaxis, yaxis: axis("Eager's time ÷ inductor's", { ticksuffix: "×" }), bargap: 0.45 },
    360,
  );
}

function flexTable(machine, controls, suite, rows) {
  const side = (title, index) => {
    const time = (row) => {
      const point = row.points[index];
      if (point?.value("seconds"))
        return [figureCell(point, "seconds"), el("small", hashLabel(machine.commits[point.latest]))];
      return statusBadge(whyNoneToday(machine, suite, row.case.name, FLEX_VARIANTS[index]));
    };
    return [
      { title: `${title} time`, style: "number", cell: time, sort: (row) => row.points[index]?.value("seconds") },
      {
        title: `${title} throughput`,
        style: "number",
        cell: (row) => figureCell(row.points[index], "rate"),
        sort: (row) => row.points[index]?.value("rate"),
      },
    ];
  };
  const link = (row) => {
    const points = row.points.filter(Boolean);
    return caseLink(
      points[0],
      curveAddress(points[0], { variant: points.map((point) => point.variant.name), scale: "log" }),
    );
  };
  const columns = [
    { title: "Case", cell: (row) => [link(row), el("small", row.case.shape)], sort: (row) => row.case.name },
    {
      title: "Speed-up",
      style: "number",
      cell: (row) => (row.speedUp ? speedBadge(row.speedUp) : nothing("Both need a ratio to the reference")),
      sort: (row) => row.speedUp,
    },
    ...side("Eager", 0),
    ...side("Inductor", 1),
  ];
  return table(controls, "flex", columns, rows);
}
