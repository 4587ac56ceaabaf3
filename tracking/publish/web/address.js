// All state lives after the # of the URL, so that it can be shared, and the back button undoes a step.

function currentFilters() {
  return new URLSearchParams(location.hash.slice(1));
}

/** The address of `base` with these filters changed. A value may be a list, or null to drop the filter. */
function addressOf(changes, base = []) {
  const filters = new URLSearchParams(base);
  for (const [name, value] of Object.entries(changes)) {
    filters.delete(name);
    for (const each of [value ?? []].flat()) filters.append(name, each);
  }
  return `#${filters}`;
}

function withoutPages(filters) {
  return [...filters].filter(([name]) => !name.endsWith("-page"));
}

function machineFilters(machine) {
  const branch = BRANCHES.length > 1 ? machine?.branch : null;
  return { branch, machine: machine?.name, environment: machine?.environment };
}

/** It names the machine, since the one that the page opens on changes as results come in. */
function viewAddress(machine, view, filters = {}) {
  return addressOf({ view, ...machineFilters(machine), ...filters });
}

function curveAddress(point, filters = {}) {
  const { suite, variant } = point;
  return viewAddress(point.machine, "curves", {
    suite: suite.name,
    case: point.case.name,
    variant: variant.name,
    ...filters,
  });
}

function changeAddress(change) {
  const commit = change.point.machine.commits[change.run].short;
  const figure = change.point.has(change.figure.name) ? change.figure.name : null;
  return curveAddress(change.point, { figure, commit });
}
