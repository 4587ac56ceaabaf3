// Builds elements. Strings become text nodes, so no text from the data is ever read as HTML.

/** `el("td.number", {title: "…"}, child, …)`. The attributes are optional. Null and false children are dropped. */
function el(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  element.classList.add(...classes.filter(Boolean));
  const attributes = children[0]?.constructor === Object ? children.shift() : {};
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") element.addEventListener(name, value);
    else if (value !== null && value !== undefined) element.setAttribute(name, value);
  }
  return fill(element, children);
}

function fill(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter((child) => child || child === 0));
  return element;
}

/** As `fill`, for controls. The one in use stays in place, or it would forget what the reader has typed so far. */
function refill(container, controls) {
  const active = document.activeElement;
  const kept = active.matches("select, input") && [...container.children].find((child) => child.contains(active));
  const twinIn = (control) => [...control.querySelectorAll("select, input")].find(({ id }) => id === active.id);
  const at = kept ? controls.findIndex(twinIn) : -1;
  const twin = at < 0 ? null : twinIn(controls[at]);
  if (twin?.innerHTML !== active.innerHTML) return fill(container, controls);
  // Setting it would move the caret.
  if (active.value !== twin.value) active.value = twin.value;
  if (kept !== active.parentElement) refill(kept, [...controls[at].children]);
  for (const child of [...container.children]) if (child !== kept) child.remove();
  kept.before(...controls.slice(0, at));
  kept.after(...controls.slice(at + 1));
  return container;
}

/** A name such as triton_persistent_tma, which a narrow table may break after a dot or an underscore. */
function breakable(name) {
  return name.split(/(?<=[._])/).map((part, index) => [index > 0 && el("wbr"), part]);
}

function byId(id) {
  return document.getElementById(id);
}

function card(title, aside, ...children) {
  return el("section.card", el("h3", title, aside && [" ", el("span.aside", aside)]), children);
}

function empty(...why) {
  return el("p.empty", why);
}

function note(...text) {
  return el("p.note", text);
}

/** `tone` is "good", "bad", "warn" or empty. */
function badge(text, tone = "") {
  return el(`span.badge.${tone}`, text);
}
