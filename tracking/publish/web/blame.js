// Which commit made a step, and what it changed in the stored launches.

const MOST_DIFFERENCES = 4;

/** Its one suspect, or else `OLD..NEW`: all that lies between the two measurements. */
function blameName({ point, since, run, suspects }, spell = (commit) => commit.short) {
  const { commits } = point.machine;
  return suspects.length === 1 ? spell(suspects[0]) : `${spell(commits[since])}..${spell(commits[run])}`;
}

function blameAttributes(change) {
  return { "data-commit": blameName(change, (commit) => commit.hash) };
}

function blameText(change) {
  const { suspects } = change;
  return `${blameName(change)} ${suspects.length === 1 ? suspects[0].subject : `(${counted(suspects.length, "suspect")})`}`;
}

function diffLink({ hash }) {
  const href = DATA.commitUrl ? DATA.commitUrl + hash : `${DATA.diffs}/${hash}.html`;
  return el("a.diff", { href }, "diff");
}

/** A range is never headed by one of its commits, which would pass for the cause. */
function blameCell(change) {
  const { suspects } = change;
  if (suspects.length === 1) return [commitLabel(suspects[0]), el("small", diffLink(suspects[0]))];
  const range = el("code", blameName(change));
  if (!suspects.length) return [range, el("small", "No commit here changed what runs")];
  const list = el("ul");
  const toggle = () =>
    fill(list, suspects.map((commit) => el("li", commitLabel(commit), " ", diffLink(commit))).reverse());
  return [range, el("details", { toggle }, el("summary", `One of ${suspects.length} commits`), list)];
}

/** The menu of commits, measured or not. Gives a test for changes, or null. The URL may also give a `blameName`. */
function chooseBlame(machine, controls) {
  const commits = COMMITS.slice(machine.commits[0].index, machine.commits.at(-1).index + 1);
  const asked = controls.asked.get("commit");
  const isRange = asked?.includes("..") && machine.changes.some((change) => blameName(change) === asked);
  const resolve = (text) => (isRange && text === asked ? text : commitNamed(commits, text)?.short);
  const options = [...(isRange ? [asked] : []), ...commitOptions(commits)];
  const name = controls.select("commit", "Commit", options, { all: "All commits", resolve });
  if (name === null) return null;
  return (change) => blameName(change) === name || change.suspects.some((commit) => commit.short === name);
}

function differencesCell({ differences }) {
  if (!differences.length) return nothing("The stored launches do not differ, or one side has none");
  const isOneKernel = differences.every(([kernel]) => kernel === differences[0][0]);
  const shown = (value) => clipped(value === null ? "none" : String(value), 40);
  const item = ([kernel, what, before, after]) =>
    el(
      "li",
      !isOneKernel && el("span.faint", kernel, ": "),
      what === "machine code" ? "machine code" : [el("bdi", what), ` ${shown(before)} → ${shown(after)}`],
    );
  const [first, rest] = [differences.slice(0, MOST_DIFFERENCES), differences.slice(MOST_DIFFERENCES)];
  return [
    el("ul.differences", first.map(item)),
    rest.length > 0 && el("details", el("summary", `and ${rest.length} more`), el("ul.differences", rest.map(item))),
    isOneKernel && el("small", differences[0][0]),
  ];
}

/** A column for a table of changes, if one of them has something to put in it. */
function differencesColumns(changes, changeOf = (row) => row) {
  const column = { title: "What changed", style: "prose.brief", cell: (row) => differencesCell(changeOf(row)) };
  return changes.some((change) => change.differences.length) ? [column] : [];
}
