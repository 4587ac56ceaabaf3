// Shows the view that the URL names.

const VIEWS = byName([
  { name: "overview", tab: "Overview", title: "Overview", build: overviewView, intro: overviewIntro },
  {
    name: "changes",
    tab: "Changes",
    title: "Regressions and gains",
    build: changesView,
    intro: () =>
      "Times are judged by their ratio to a reference that ran in the same rounds. A step counts if it is larger than the noise, both within a run and from one run to the next.",
  },
  {
    name: "compare",
    tab: "Compare",
    title: "Two commits, environments or machines",
    build: compareView,
    intro: () =>
      "Lower is better. A change counts if it passes both the floor of its figure and the two 99% confidence intervals together.",
  },
  {
    name: "standing",
    tab: "Standing",
    title: "Standing against peers",
    build: standingView,
    intro: () =>
      "Above 1× is faster than the peer. Speeds come from ratios to a reference that ran in the same rounds, so they hold even where the peer was measured at another commit.",
  },
  {
    name: "curves",
    tab: "Curves",
    title: "Over commits",
    build: curvesView,
    intro: () => "Point at a mark for its commit. Drag to zoom, and double-click to zoom out.",
  },
  {
    name: "lengths",
    tab: "Throughput",
    title: "Throughput against length",
    build: lengthsView,
    intro: () =>
      "FLOPs count visible pairs only. Cases that are limited by memory are in GB/s. Error bars are 99% confidence intervals.",
  },
  {
    name: "flex",
    tab: "Flex",
    title: "FlexAttention: eager against inductor",
    build: flexView,
    intro: () =>
      "The speed-up divides the two variants' ratios to the reference, so it can differ a little from the quotient of their times.",
  },
  {
    name: "missing",
    tab: "Missing",
    title: "Why a point is missing",
    build: missingView,
    intro: () => "Every point of this machine's suites that has no value, and the files that could not be used.",
  },
]);

function overviewIntro({ commits }) {
  return [
    `${counted(commits.length, "measured commit")}, up to `,
    commitLabel(commits.at(-1)),
    ` (${day(commits.at(-1).date)}).`,
  ];
}

/** A filter that no longer fits after the reader changed another is dropped in silence. One from a link is reported. */
function go(address, { typing = false, kept } = {}) {
  const isSameSearch = typing && history.state?.typing;
  history[isSameSearch ? "replaceState" : "pushState"]({ typing }, "", address);
  const { accepted, refused } = show({ isFromLink: false, kept });
  if (refused.length) history.replaceState({ typing }, "", `#${accepted}`);
}

/** The suite and the case go along to the next view, and past one that lacks them. */
function tabs(machine, current, kept) {
  return [...VIEWS.values()].map((view) => {
    const href = viewAddress(machine, view.name, kept);
    const click = (event) => {
      if (event.ctrlKey || event.metaKey || event.shiftKey) return;
      event.preventDefault();
      go(href, { kept });
      scrollTo(0, 0);
    };
    return el("a", { id: `tab-${view.name}`, href, click, "aria-current": view === current ? "page" : null }, view.tab);
  });
}

function keptFilters({ asked, refused }) {
  const valueOf = (name) => (refused.some(([each]) => each === name) ? null : asked.get(name));
  return { suite: valueOf("suite"), case: valueOf("case") };
}

function noResults(controls) {
  const why =
    DATA.damaged.length + DATA.offBranch.length ? "No result file could be used. " : "Nothing has been measured. ";
  const how = ["Run ", el("code", "asv run HEAD~5..HEAD"), ", and then ", el("code", "asv publish"), "."];
  return [card("No results yet", "", empty(why, how)), damagedCard(controls), straysCard(controls)];
}

function notices(machine, view, refused) {
  const asked = refused
    .slice(0, 5)
    .map(([name, value]) => `${name} “${clipped(value, 60)}”`)
    .join(", ");
  const hasDamage = machine && DATA.damaged.length > 0 && view.name !== "missing";
  return [
    asked && el("p.notice", "These results have no ", el("bdi", asked), ". The rest of the link is shown."),
    hasDamage &&
      el(
        "p.notice",
        `Skipped ${counted(DATA.damaged.length, "damaged file")}. `,
        el("a", { href: viewAddress(machine, "missing") }, "See which"),
      ),
  ];
}

function show({ isFromLink, kept }) {
  const focused = document.activeElement;
  const controls = new Controls(currentFilters(), go);
  const view = controls.read("view", (name) => VIEWS.get(name)) ?? VIEWS.get("overview");
  const machine = MACHINES.length ? chooseMachine(controls) : null;
  const machineControls = controls.take();
  fill(byId("view"), machine ? view.build(machine, controls, machineControls) : noResults(controls));
  refill(byId("machines"), machineControls);
  refill(byId("filters"), controls.take());
  fill(byId("tabs"), tabs(machine, view, kept ?? keptFilters(controls)));
  fill(byId("title"), view.title);
  fill(byId("intro"), machine && view.intro(machine));
  fill(byId("notices"), notices(machine, view, isFromLink ? controls.refused : []));
  fill(
    byId("setup"),
    machine?.setup.length > 0 && `Last measured with: ${machine.setup.map((entry) => entry.join(" ")).join(" · ")}`,
  );
  document.title = `${view.title} · attnkern performance`;
  fitTables();
  drawCharts();
  // The element that had the focus has been made anew, or is gone with its view.
  if (focused !== document.body) (byId(focused.id) ?? byId("title")).focus({ preventScroll: true });
  return controls;
}

addEventListener("hashchange", () => {
  show({ isFromLink: true });
  // An entry with a state was shown before, and the browser returns to its place.
  if (history.state === null) {
    history.replaceState({}, "");
    scrollTo(0, 0);
  }
});
addEventListener("resize", fitTables);
// An opened reason takes room.
addEventListener("toggle", fitTables, { capture: true });
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => show({ isFromLink: false }));
history.replaceState({}, "");
show({ isFromLink: true });
