// Every use of Plotly. It reads tags and entities in any text, so all text passes through `plain`. Hover text is
// never a template, since there it would also read %{…}.

const waitingCharts = [];
const drawnCharts = [];

function plain(text) {
  return text.replace(/[&<>$]/g, (character) => `&#${character.charCodeAt(0)};`);
}

function hoverText(...lines) {
  return lines
    .filter(Boolean)
    .map((line) => plain(clipped(line, Math.min(100, Math.floor(innerWidth / 9)))))
    .join("<br>");
}

function themeColour(name) {
  return getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
}

function axis(title, settings = {}) {
  const line = themeColour("line");
  return {
    title: { text: plain(title), standoff: 10 },
    gridcolor: line,
    linecolor: line,
    zeroline: false,
    automargin: true,
    ...settings,
  };
}

/** The settings of an axis of commits, a function that gives a commit's place on it, and the room for its labels. */
function commitAxis(commits) {
  const hasRoom = commits.length <= innerWidth / 36 && innerWidth > 640;
  const isLevel = commits.length <= innerWidth / (hasRoom ? 300 : 100);
  const placeOf = (commit) => commit.short + (hasRoom ? plain(` ${clipped(commit.subject, 30)}`) : "");
  const margin = Math.max(0.5, commits.length / 100);
  const settings = {
    type: "category",
    categoryorder: "array",
    categoryarray: commits.map(placeOf),
    range: [-margin, commits.length - 1 + margin],
    tickangle: isLevel ? 0 : -35,
    nticks: hasRoom ? commits.length + 1 : Math.floor(innerWidth / 60),
    tickfont: { size: 11 },
    showgrid: false,
  };
  return { settings: axis("", settings), placeOf, labelHeight: isLevel ? 0 : hasRoom ? 140 : 30 };
}

/** A line at each tag. That of a commit which the axis lacks stands between its neighbours. */
function tagLines(commits) {
  const colour = themeColour("faint");
  const tagged = COMMITS.slice(commits[0].index, commits.at(-1).index + 1).filter((commit) => commit.tags.length);
  return tagged.map((commit) => {
    const place = commits.findIndex((each) => each.index >= commit.index);
    const x = commits[place] === commit ? place : place - 0.5;
    const text = plain(clipped(commit.tags.join(", "), 30));
    return {
      type: "line",
      layer: "below",
      yref: "paper",
      y0: 0,
      y1: 1,
      x0: x,
      x1: x,
      line: { color: colour, width: 1, dash: "dot" },
      label: { text, textposition: "end", yanchor: "bottom", font: { size: 11, color: colour } },
    };
  });
}

/** The look of a variant's line. A peer's is dotted, with diamonds. */
function lineStyle(variant, isCrowded = false) {
  const { colour, peer } = variant;
  return {
    type: "scatter",
    mode: isCrowded ? "lines" : "lines+markers",
    name: plain(variant.name),
    hoverinfo: "text",
    line: { color: colour, width: isCrowded ? 1.25 : 2, dash: peer ? "dot" : "solid" },
    marker: { color: colour, size: 7, symbol: peer ? "diamond" : "circle" },
  };
}

function levelLine(y, text) {
  const colour = themeColour("faint");
  const label = { text: plain(text), textposition: "start", yanchor: "bottom", font: { size: 11, color: colour } };
  return {
    type: "line",
    xref: "paper",
    x0: 0,
    x1: 1,
    y0: y,
    y1: y,
    line: { color: colour, width: 1, dash: "dash" },
    label,
  };
}

/** An element for `drawCharts` to fill. A click on a point follows its `customdata`, an address. */
function chart(description, traces, layout, height = 420) {
  const element = el("div.chart", { role: "group", "aria-label": description });
  element.style.height = `${height}px`;
  waitingCharts.push([element, traces, layout]);
  return element;
}

/** A picture leaves the page behind, so it gets a title, a legend and the name of the machine. */
function savePicture(element) {
  const title = element.getAttribute("aria-label");
  const subtitle = [...byId("machines").querySelectorAll("select")].map((menu) => menu.selectedOptions[0].text);
  const layout = {
    ...structuredClone(element.layout),
    title: { text: plain(title), subtitle: { text: plain(subtitle.join(", ")) }, x: 0.01, font: { size: 15 } },
    showlegend: true,
    legend: {},
    margin: { ...element.layout.margin, t: 96 },
  };
  const size = { width: 1200, height: element.clientHeight + 70, scale: 2 };
  const filename = title.replace(/[^\w.]+/g, "-").slice(0, 100);
  return Plotly.downloadImage({ data: element.data, layout }, { format: "png", filename, ...size });
}

async function drawCharts() {
  for (const element of drawnCharts.splice(0)) Plotly.purge(element);
  const charts = waitingCharts.splice(0);
  // Compiling Plotly takes longer than all else, so it waits for the first chart, and for the rest to be painted.
  if (charts.length && !window.Plotly) {
    await new Promise((resume) => requestAnimationFrame(() => setTimeout(resume)));
    if (!window.Plotly) document.head.append(el("script", byId("plotly").textContent));
  }
  for (const [element, traces, layout] of charts.filter(([each]) => each.isConnected)) {
    const font = { family: getComputedStyle(document.body).fontFamily, size: 12, color: themeColour("text") };
    const background = themeColour("card");
    const common = {
      font,
      margin: { t: 28, r: 12, b: 36, l: 56 },
      paper_bgcolor: background,
      plot_bgcolor: background,
      showlegend: false,
      hovermode: "closest",
      hoverlabel: { align: "left", bgcolor: background, bordercolor: themeColour("faint"), font },
    };
    const save = { name: "save", title: "Save as PNG", icon: Plotly.Icons.camera, click: savePicture };
    // The buttons are listed, since one of Plotly's own would upload the chart.
    const modeBarButtons = [["zoom2d", "pan2d", "resetScale2d", save]];
    Plotly.newPlot(element, traces, { ...common, ...layout }, { responsive: true, displaylogo: false, modeBarButtons });
    element.on("plotly_click", ({ points: [{ customdata }] }) => customdata && location.assign(customdata));
    drawnCharts.push(element);
  }
}
