// Today's throughput against length, for cases that differ in nothing else.

function lengthsView(machine, controls) {
  const rated = machine.points.filter((point) => point.case.family && point.value("rate"));
  if (!rated.length)
    return card(
      "No throughput yet",
      "",
      empty("No case whose name ends in its length has been timed on this machine."),
    );
  const lengthsOf = (points) => unique(points.map((point) => point.case.length)).sort((a, b) => a - b);
  const suite = controls.suite(rated);
  const inSuite = rated.filter((point) => point.suite === suite);
  const families = grouped(inSuite, (point) => point.case.family);
  const [longest] = sortedBy([...families.keys()], (name) => lengthsOf(families.get(name)).length, -1);
  const fallback = inSuite.find(controls.askedCase(inSuite))?.case.family ?? longest;
  const family = controls.select("family", "Cases", [...families.keys()], { fallback, drops: ["case"] });
  const names = suite.variants.filter((name) => families.get(family).some((point) => point.variant.name === name));
  const chosen = controls.variants(names);
  const points = sortedBy(
    families.get(family).filter((point) => chosen.includes(point.variant.name)),
    (point) => point.case.length,
    1,
  );

  const byUnit = [...grouped(points, (point) => point.case.unit)];
  const hint =
    lengthsOf(points).length === 1 &&
    note(`Only one length was measured. ATTNKERN_BENCH_SET=${DATA.sets.at(-1)} measures all that there are.`);
  return [
    card(
      family,
      "The latest value of each point. Click one for its curve",
      byUnit.map(([unit, own]) => lengthChart(own, unit, lengthsOf(own))),
      hint,
    ),
    card("By length", "With the commit of each value", lengthTable(machine, controls, points, chosen)),
  ];
}

function lengthChart(points, unit, lengths) {
  const traces = [...grouped(points, (point) => point.variant)].map(([variant, own]) => {
    const readings = own.map((point) => point.reading("rate"));
    const share = (point) => point.limit && `${percent(point.value("rate") / point.limit.rate)} of the limit`;
    return {
      ...lineStyle(variant),
      x: own.map((point) => point.case.length),
      y: readings.map(({ value }) => value),
      error_y: {
        array: readings.map(({ value, high }) => high - value),
        arrayminus: readings.map(({ value, low }) => value - low),
        color: variant.colour,
        thickness: 1,
        width: 3,
      },
      customdata: own.map((point) => curveAddress(point, { figure: "rate" })),
      hovertext: own.map((point) =>
        commitHover(
          point,
          point.latest,
          `${variant.name}: ${figureCell(point, "rate")}`,
          share(point),
          point.case.name,
          point.case.shape,
        ),
      ),
    };
  });
  const [limit] = sortedBy(points.map((point) => point.limit).filter(Boolean), (each) => each.run, -1);
  const top = Math.max(limit?.rate ?? 0, ...points.map((point) => point.reading("rate").high));
  const layout = {
    xaxis: axis("Length in tokens", { type: "log", tickvals: lengths, ticktext: lengths.map(String) }),
    yaxis: axis(unit, { range: [0, 1.08 * top], exponentformat: "none" }),
    shapes: limit ? [levelLine(limit.rate, `Measured limit: ${digits(limit.rate)} ${unit} (${limit.case})`)] : [],
  };
  return chart(`${points[0].suite.name} ${points[0].case.family}: ${unit} against length`, traces, layout, 460);
}

function lengthTable(machine, controls, points, variants) {
  const cell = (row, variant) => {
    const point = row.beside(variant);
    if (!point?.value("rate")) return statusBadge(whyNoneToday(machine, row.suite, row.case.name, variant));
    const link = el("a", { href: curveAddress(point, { figure: "rate" }) }, digits(point.value("rate")));
    return [link, el("small", hashLabel(machine.commits[point.latest]))];
  };
  const columns = [
    { title: "Length", cell: (row) => el("span", { title: row.case.shape }, row.case.length) },
    { title: "Unit", cell: (row) => el("span.faint", row.case.unit) },
    ...variants.map((name) => ({
      title: name,
      label: variantLabel(name),
      style: "number",
      cell: (row) => cell(row, name),
    })),
  ];
  return table(
    controls,
    "lengths",
    columns,
    [...grouped(points, (point) => point.case).values()].map(([first]) => first),
  );
}
