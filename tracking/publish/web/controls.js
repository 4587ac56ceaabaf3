// Reads filters from the URL and makes their controls. A value that the results lack gives way to the default.

class Controls {
  /** `go(address, how)` shows another address. `how.typing` makes one step back of a whole search. */
  constructor(asked, go) {
    this.asked = asked;
    this.go = go;
    this.accepted = new URLSearchParams();
    this.refused = [];
    this.elements = [];
    this.pinned = {}; // defaults that go into the URL when a filter changes
  }

  /** Hands over the controls that were made since the last call. */
  take() {
    return this.elements.splice(0);
  }

  change(changes) {
    this.go(addressOf(changes, currentFilters()));
  }

  /** Another filter means other rows, so tables return to their first page. */
  filter(changes, how) {
    this.go(addressOf({ ...this.pinned, ...changes }, withoutPages(currentFilters())), how);
  }

  /** The values of a filter that `resolve` knows, as it gives them. */
  readAll(name, resolve) {
    const values = [];
    for (const text of unique(this.asked.getAll(name))) {
      const value = resolve(text);
      if (value === undefined) {
        this.refused.push([name, text]);
      } else {
        this.accepted.append(name, text);
        values.push(value);
      }
    }
    return values;
  }

  read(name, resolve) {
    return this.readAll(name, resolve)[0];
  }

  /**
   * `options` are names or `[value, text]` pairs. `all` names an option that filters nothing: it gives null. A new
   * choice drops the filters in `drops`.
   */
  select(name, label, options, { all, fallback, resolve, drops = [] } = {}) {
    const pairs = options.map((option) => (Array.isArray(option) ? option : [option, option]));
    const known = resolve ?? ((text) => pairs.find(([value]) => value === text)?.[0]);
    const chosen = this.read(name, known) ?? fallback ?? (all ? null : pairs[0][0]);
    const dropped = Object.fromEntries(drops.map((each) => [each, null]));
    const menu = el(
      "select",
      { id: `filter-${name}`, change: () => this.filter({ ...dropped, [name]: menu.value || null }) },
      [...(all ? [["", all]] : []), ...pairs].map(([value, text]) => el("option", { value }, text)),
    );
    menu.value = chosen ?? "";
    this.elements.push(el("label", el("span", { id: `label-${name}` }, label), menu));
    menu.setAttribute("aria-labelledby", `label-${name}`);
    return chosen;
  }

  /** One of a machine's runs, or null. The URL may give a tag, or any prefix of its hash from four digits up. */
  run(machine, label, runs, all) {
    const commits = runs.map((run) => machine.commits[run]);
    const resolve = (text) => commitNamed(commits, text)?.short;
    const short = this.select("commit", label, commitOptions(commits), { all, resolve });
    return runs.findLast((run) => machine.commits[run].short === short) ?? null;
  }

  /** For a view that shows one suite: a menu that opens on the first one with the case that the URL asks for. */
  suite(points) {
    const holder = points.find(this.askedCase(points));
    const names = unique(points.map((point) => point.suite.name));
    return SUITES.get(this.select("suite", "Suite", names, { fallback: holder?.suite.name }));
  }

  /** A test for the points of the case in the URL, which may be another view's search. */
  askedCase(points) {
    const text = this.asked.get("case");
    const isCase = nameTest(
      text ?? "",
      points.map((point) => point.case.name),
    );
    return (point) => text !== null && isCase(point.case.name);
  }

  /** A text box. Gives a test for names. */
  search(name, label, names) {
    const text = this.read(name, (typed) => typed) ?? "";
    const box = el("input", {
      id: `filter-${name}`,
      type: "search",
      value: text,
      placeholder: "Part of a name",
      spellcheck: "false",
      input: () => this.filter({ [name]: box.value || null }, { typing: true }),
    });
    this.elements.push(el("label", el("span", label), box));
    return nameTest(text, names);
  }

  /** Toggles that are also a chart's legend. Gives the chosen names, at least one, in the order of `names`. */
  variants(names, fallback = names) {
    const asked = this.readAll("variant", (text) => names.find((name) => name === text));
    const chosen = names.filter((name) => (asked.length ? asked : fallback).includes(name));
    const toggle = (name) => {
      const next = names.filter((each) => chosen.includes(each) !== (each === name));
      this.change({ variant: next.length ? next : names });
    };
    const chips = names.map((name) =>
      el(
        "button",
        { id: `variant-${name}`, "aria-pressed": chosen.includes(name), click: () => toggle(name) },
        variantLabel(name),
      ),
    );
    const every = el("button.every", { id: "every-variant", click: () => this.change({ variant: names }) }, "Show all");
    this.elements.push(el("fieldset.chips", el("legend", "Variants and peers"), chips, names.length > 1 && every));
    return chosen;
  }
}

/** A whole name picks only itself; otherwise a name must hold each word. */
function nameTest(text, names) {
  if (names.includes(text.trim())) return (candidate) => candidate === text.trim();
  const words = text.toLowerCase().split(/\s+/);
  return (candidate) => words.every((word) => candidate.toLowerCase().includes(word));
}

function commitNamed(commits, text) {
  const isPrefix = (commit) => text.length >= 4 && commit.hash.startsWith(text.toLowerCase());
  return commits.find((commit) => commit.tags.includes(text)) ?? commits.findLast(isPrefix);
}

function commitOptions(commits) {
  const textOf = ({ short, tags, subject }) => [short, ...tags.map((tag) => `(${tag})`), clipped(subject, 60)];
  return commits.map((commit) => [commit.short, textOf(commit).join(" ")]).reverse();
}
