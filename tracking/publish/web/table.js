// Tables that sort and turn pages. Only one page is ever built, so thousands of rows cost nothing.

/**
 * A column is `{title, cell(row), style, hint, sort(row)}`; the last three may be left out. `name` is the table's id,
 * and begins its filters in the URL. `start` is a row whose page is shown first, and which is marked.
 */
function table(controls, name, columns, rows, { pageSize = 50, start = null, attributes = () => ({}) } = {}) {
  const keyOf = (column) => column.title.toLowerCase().replace(/[^a-z0-9]+/g, "_");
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
    const click = () => exists && controls.change({ [`${name}-page`]: to });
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

/** Rows without a value come last in either direction. */
function sortedBy(rows, valueOf, sign) {
  const collator = new Intl.Collator("en", { numeric: true });
  const compare = (a, b) => (typeof a === "string" ? collator.compare(a, b) : (a > b) - (a < b));
  return rows
    .map((row) => [valueOf(row) ?? null, row])
    .sort(([a], [b]) => (a === null || b === null ? (a === null) - (b === null) : sign * compare(a, b)))
    .map(([, row]) => row);
}
