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
