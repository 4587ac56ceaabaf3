// Tables that sort and turn pages. Only one page is ever built, so thousands of rows cost nothing.

// In pixels: room for a speed or a short hash.
const LEAST_COLUMN = 60;

/**
 * A column is `{title, cell(row), style, hint, sort(row), key}`; the last four may be left out. `name` is the table's
 * id, and begins its filters in the URL. `start` is a row whose page is shown first, and which is marked.
 */
function table(controls, name, columns, rows, { pageSize = 50, start = null, attributes = () => ({}) } = {}) {
  const keyOf = (column) => column.key ?? column.title.toLowerCase().replace(/[^a-z0-9]+/g, "_");
  const order = controls.read(`${name}-sort`, (text) => {
    const column = columns.find((each) => each.sort && keyOf(each) === text.replace(/^-/, ""));
    return column && { column, sign: text.startsWith("-") ? -1 : 1 };
  });
  const sorted = order ? sortedBy(rows, order.column.sort, order.sign) : rows;
  const pages = Math.max(1, Math.ceil(rows.length / pageSize));
  const asked = controls.read(`${name}-page`, (text) =>
    /^[1-9]\d*$/.test(text) && text <= pages ? Number(text) : undefined,
  );
  const page = asked ?? Math.floor(Math.max(0, sorted.indexOf(start)) / pageSize) + 1;
  const first = (page - 1) * pageSize;
  const shown = sorted.slice(first, first + pageSize);

  const heading = (column) => {
    const sign = order?.column === column ? order.sign : 0;
    const next = { 0: keyOf(column), 1: `-${keyOf(column)}`, "-1": null }[sign];
    const click = () => controls.change({ [`${name}-sort`]: next, [`${name}-page`]: null });
    return el(
      `th.${column.style ?? ""}`,
      { scope: "col", title: column.hint, "aria-sort": { 1: "ascending", "-1": "descending" }[sign] },
      column.sort
        ? el("button", { id: `${name}-by-${keyOf(column)}`, click }, column.title)
        : (column.label ?? column.title),
    );
  };
  const line = (row) =>
    el(
      row === start ? "tr.marked" : "tr",
      attributes(row),
      columns.map((column) => el(`td.${column.style ?? ""}`, { "data-label": column.title }, column.cell(row))),
    );
  const turn = (text, to) => {
    const exists = to >= 1 && to <= pages;
    const click = () => {
      if (!exists) return;
      controls.change({ [`${name}-page`]: to });
      const top = byId(name).closest(".card");
      if (top.getBoundingClientRect().top < 0) top.scrollIntoView();
    };
    return el("button", { id: `${name}-${text.toLowerCase()}`, "aria-disabled": !exists, click }, text);
  };
  const count = `${first + 1}–${first + shown.length} of ${counted(rows.length, "row")}`;
  return [
    el(
      "div.scroll",
      el("table", { id: name }, el("thead", el("tr", columns.map(heading))), el("tbody", shown.map(line))),
    ),
    pages > 1 && el("div.pager", count, turn("Previous", page - 1), turn("Next", page + 1)),
  ];
}

/** No column may be cut off, so each table gets the first of the style sheet's layouts that fits. */
function fitTables() {
  for (const frame of document.querySelectorAll(".scroll")) {
    const numbers = frame.querySelectorAll("th.number").length;
    const canBand = numbers >= 4 && frame.clientWidth / numbers >= LEAST_COLUMN;
    frame.style.setProperty("--numbers", numbers);
    for (const layout of innerWidth > 640 ? ["", "tight", canBand ? "tight banded" : "stacked"] : ["stacked"]) {
      frame.firstChild.className = layout;
      if (frame.scrollWidth <= frame.clientWidth) break;
    }
  }
}

/** Rows without a value come last in either direction. */
function sortedBy(rows, valueOf, sign) {
  const collator = new Intl.Collator("en", { numeric: true });
  const compare = (a, b) => (typeof a === "string" ? collator.compare(a, b) : (a > b) - (a < b));
  return rows
    .map((row) => [valueOf(row) ?? null, row])
    .sort(([a], [b]) => (a === null || b === null ? (a === null) - (b === null) : sign * compare(a, b)))
    .map(([, row]) => row);
}
