// One case over commits: a line for each variant, with its confidence band.

// A variant this many times slower than the best would flatten the other lines, so it starts switched off.
const FAR_BEHIND = 5;
// More marks than these on a line would run together, and are slow to draw.
const MOST_MARKS = 120;

function curvesView(machine, controls) {
  if (!machine.points.length) return card("No curves yet", "", noTimes(machine));
  const suite = controls.suite(machine.points);
  const inSuite = machine.points.filter((point) => point.suite === suite);
  const byCase = grouped(inSuite, (point) => point.case.name);
  const [fullest] = sortedBy(
    [...byCase.keys()],
    (name) => byCase.get(name).reduce((sum, point) => sum + point.runs.length, 0),
    -1,
  );
  const resolve = () => inSuite.find(controls.askedCase(inSuite))?.case.name;
  const points = byCase.get(controls.select("case", "Case", [...byCase.keys()], { fallback: fullest, resolve }));
  const case_ = points[0].case;

  const names = [...suite.figures.keys()].flatMap((name) =>
    name === "seconds" && case_.work ? [name, "rate"] : [name],
  );
  const fallback =
    suite.isLimits && case_.work ? "rate" : names.find((name) => points.some((point) => point.has(name)));
  const options = names.map((name) => [name, figureOf(suite, case_, name).label]);
  const figure = figureOf(suite, case_, controls.select("figure", "Figure", options, { fallback }));
  const isLog =
    controls.select("scale", "Scale", [
      ["linear", "Linear"],
      ["log", "Logarithmic"],
    ]) === "log";
  const runs = unique(points.flatMap((point) => point.triedRuns)).sort((a, b) => a - b);
  const marked = controls.run(machine, "Mark a commit", runs, "None");
  const chosen = controls.variants(
    points.map((point) => point.variant.name),
    nearTheBest(points, figure),
  );
  const shown = points.filter((point) => chosen.includes(point.variant.name));

  const changes = machine.changes.filter((change) => shown.includes(change.point));
  const steps = changes.filter((change) => change.counts && change.figure === figure && change.kind !== "status");
  const hasValues = shown.some((point) => point.has(figure.name));
  const plot = hasValues
    ? curveChart(machine, shown, figure, { runs, marked, isLog, steps })
    : empty("None of these variants has this figure. The table below says why.");
  const absent = machine.commits.length - runs.length;
  const why = el(
    "a",
    {
      href: viewAddress(machine, "missing", {
        suite: suite.name,
        case: case_.name,
        commit: lastWithout(machine, runs)?.short,
      }),
    },
    "See why",
  );
  return [
    card(
      case_.name,
      case_.shape,
      latestSpeeds(shown),
      plot,
      hasValues && curveKey(figure, case_, shown),
      absent > 0 && note(`This case is missing from ${counted(absent, "other measured commit")}. `, why),
    ),
    changes.some((change) => change.counts) &&
      card(
        "Regressions and gains",
        "",
        changeTable(
          controls,
          "changes",
          changes.filter((change) => change.counts),
        ),
      ),
    card("By commit", figure.label, curveTable(machine, controls, shown, figure, runs, marked)),
  ];
}

/** A ratio is to the reference, so the curves alone do not say how two of them stand. */
function latestSpeeds(shown) {
  const ours = shown.filter((point) => point.isOurs);
  const [point] = ours.length === 1 ? ours : ofDefaultVariants(ours);
  if (!point || point.latest === null) return null;
  const { speeds } = standingRow(point);
  const items = shown
    .filter(({ variant }) => speeds.has(variant.name))
    .map(({ variant }) => el("li", speedBadge(speeds.get(variant.name).speed), ` against ${variant.peer}`));
  return items.length > 0 && el("ul.speeds", el("li.faint", `Latest speed of ${point.variant.name}:`), items);
}

function lastWithout(machine, runs) {
  const held = new Set(runs);
  return machine.commits.findLast((_, run) => !held.has(run));
}

function nearTheBest(points, figure) {
  const lastOf = (point) => point.value(figure.name, point.runs.at(-1));
  const best = Math.min(...points.map(lastOf).filter(Boolean));
  const isFar = (point) =>
    ["ratio", "time"].includes(figure.kind) && lastOf(point) > FAR_BEHIND * best && !point.variant.peer;
  const near = points.filter((point) => !isFar(point));
  return (near.some((point) => point.isOurs) ? near : points).map((point) => point.variant.name);
}

function curveKey(figure, case_, points) {
  const isTimed = ["ratio", "time", "rate"].includes(figure.kind);
  return note(
    `${figure.kind === "rate" ? "Higher" : "Lower"} is better. `,
    isTimed && "A band is the 99% confidence interval of one run. ",
    ["time", "rate"].includes(figure.kind) && "This figure also moves with the host and its clocks. ",
    figure.name === "ratio" && case_.plainerReference && "The reference runs a plainer call than this case. ",
    points.some((point) => point.carried.size) && "A hollow mark is carried from a commit that ran the same. ",
    "A ring marks a step that counts; along the bottom, × is a failure and ○ a skip.",
  );
}

function curveChart(machine, points, figure, { runs, marked, isLog, steps }) {
  const commits = runs.map((run) => machine.commits[run]);
  const { settings, placeOf, labelHeight } = commitAxis(commits);
  const largest = Math.max(
    ...points.map((point) => point.runs.reduce((most, run) => Math.max(most, point.value(figure.name, run)), 0)),
  );
  const [size, unit] = scaleOf(figure, figure.kind === "compile" ? 1 : largest);
  const frame = { figure, size, x: (run) => placeOf(machine.commits[run]) };
  const strips = points.map((point) => absenceTrace(point, frame)).filter((trace) => trace.x.length);
  const traces = [
    ...points.flatMap((point) => bandTraces(point, frame)),
    ...points.map((point) => lineTrace(point, frame)),
    ringTrace(steps, frame),
    ...strips,
  ];
  const layout = {
    xaxis: { ...settings, anchor: strips.length ? "y2" : "y" },
    yaxis: axis(unit ? `${figure.label} (${unit})` : figure.label, {
      type: isLog ? "log" : "linear",
      domain: [strips.length ? 0.12 : 0, 1],
      exponentformat: figure.kind === "error" ? "e" : "none",
      rangemode: ["ratio", "time", "rate"].includes(figure.kind) ? "normal" : "tozero",
    }),
    yaxis2: { domain: [0, 0.1], type: "category", visible: false, fixedrange: true },
    shapes: [...tagLines(commits), ...(marked === null ? [] : [markedColumn(runs.indexOf(marked))])],
    annotations: marked === null ? [] : [markedLabel(machine.commits[marked], runs.indexOf(marked), runs.length)],
  };
  return chart(
    `${points[0].suite.name} ${points[0].case.name}: ${figure.label} over commits`,
    traces,
    layout,
    400 + labelHeight,
  );
}

function markedColumn(place) {
  const colour = themeColour("link");
  return {
    type: "rect",
    layer: "below",
    yref: "paper",
    y0: 0,
    y1: 1,
    x0: place - 0.5,
    x1: place + 0.5,
    fillcolor: colour,
    opacity: 0.15,
    line: { color: colour, width: 2 },
  };
}

function markedLabel({ short, subject }, place, places) {
  return {
    text: plain(clipped(`${short} ${subject}`, Math.floor(innerWidth / 20))),
    x: place,
    xanchor: place < places / 2 ? "left" : "right",
    yref: "paper",
    y: 1,
    yanchor: "bottom",
    showarrow: false,
    font: { color: themeColour("link") },
  };
}

function commitHover(point, run, ...lines) {
  const { short, subject, date } = point.machine.commits[run];
  return hoverText(...lines, `${short}, ${day(date)}`, subject);
}

/** A line goes on past commits that were not measured, and breaks where the point failed or was skipped. */
function lineTrace(point, { figure, size, x }) {
  const runs = point.triedRuns;
  const readings = runs.map((run) => point.reading(figure.name, run));
  const hover = ({ value, low, high }, run) => {
    const interval = low < high ? ` (${quantity(figure, low)} to ${quantity(figure, high)})` : "";
    const carried = point.carried.has(run) && `Carried from ${point.carried.get(run)}, and not measured again`;
    return commitHover(point, run, `${point.variant.name}: ${quantity(figure, value)}${interval}`, carried);
  };
  const style = lineStyle(point.variant, point.runs.length > MOST_MARKS);
  const { colour } = point.variant;
  const color = runs.map((run) => (point.carried.has(run) ? themeColour("card") : colour));
  return {
    ...style,
    marker: point.carried.size ? { ...style.marker, color, line: { color: colour, width: 1.5 } } : style.marker,
    x: runs.map(x),
    y: readings.map((reading) => reading && reading.value / size),
    hovertext: readings.map((reading, index) => reading && hover(reading, runs[index])),
  };
}

function bandTraces(point, { figure, size, x }) {
  const stretches = [[]];
  for (const run of point.triedRuns) {
    const reading = point.reading(figure.name, run);
    if (reading) stretches.at(-1).push({ ...reading, run });
    else stretches.push([]);
  }
  const banded = stretches.filter((stretch) => stretch.some(({ low, high }) => low < high));
  if (!banded.length) return [];
  const outline = banded.flatMap((stretch) => [
    ...stretch.map(({ run, high }) => [x(run), high / size]),
    ...stretch.map(({ run, low }) => [x(run), low / size]).reverse(),
    [null, null],
  ]);
  const tint = `${point.variant.colour}2e`;
  return [
    {
      type: "scatter",
      mode: "lines",
      x: outline.map(([place]) => place),
      y: outline.map(([, value]) => value),
      fill: "toself",
      fillcolor: tint,
      // A lone point's band has no area, and shows as its outline.
      line: { color: tint, width: banded.some((stretch) => stretch.length > 1) ? 1 : 12 },
      hoverinfo: "skip",
      showlegend: false,
    },
  ];
}

function ringTrace(steps, { figure, size, x }) {
  return {
    type: "scatter",
    mode: "markers",
    x: steps.map((step) => x(step.run)),
    y: steps.map((step) => step.point.value(figure.name, step.run) / size),
    marker: {
      symbol: "circle-open",
      size: 15,
      line: { width: 2 },
      color: steps.map((step) => themeColour(step.isWorse ? "bad" : "good")),
    },
    hoverinfo: "skip",
    showlegend: false,
  };
}

function absenceTrace(point, { figure, x }) {
  const absences = [...point.absences].filter(([run]) => !point.reading(figure.name, run));
  return {
    ...lineStyle(point.variant),
    mode: "markers",
    yaxis: "y2",
    showlegend: !point.has(figure.name),
    x: absences.map(([run]) => x(run)),
    y: absences.map(() => plain(point.variant.name)),
    marker: {
      color: point.variant.colour,
      size: 8,
      symbol: absences.map(([, { status }]) => (status === "failed" ? "x" : "circle-open")),
    },
    hovertext: absences.map(([run, { status, reason }]) =>
      commitHover(point, run, `${point.variant.name} ${status}`, reason),
    ),
  };
}

function curveTable(machine, controls, points, figure, runs, marked) {
  const cell = (point, run) => {
    const reading = point.reading(figure.name, run);
    if (!reading) return statusBadge(machine.whyMissing(point.suite, point.case.name, point.variant.name, run));
    const { value, low, high } = reading;
    const interval = low < high && el("small", `±${percent((high - low) / 2 / value)}`);
    return [quantity(figure, value), interval, carriedNote(point, run)];
  };
  const columns = [
    {
      title: "Commit",
      style: "prose",
      cell: (run) => [commitLabel(machine.commits[run]), el("small", day(machine.commits[run].date))],
    },
    ...points.map((point) => ({
      title: point.variant.name,
      label: variantLabel(point.variant.name),
      style: "number",
      cell: (run) => cell(point, run),
    })),
  ];
  return table(controls, "values", columns, [...runs].reverse(), { pageSize: 25, start: marked });
}
