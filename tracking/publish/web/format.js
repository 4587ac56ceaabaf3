// Numbers and text as a reader wants them, the same in every locale.

const DASH = "–";
const SCALES = new Map([
  [
    "seconds",
    [
      [1, "s"],
      [1e-3, "ms"],
      [1e-6, "µs"],
    ],
  ],
  [
    "bytes",
    [
      [2 ** 30, "GiB"],
      [2 ** 20, "MiB"],
      [2 ** 10, "KiB"],
      [1, "B"],
    ],
  ],
]);

function digits(value, count = 3) {
  if (value === 0) return "0";
  return Math.abs(value) >= 10 ** (count - 0.5)
    ? Math.round(value).toLocaleString("en-US")
    : String(round(value, count));
}

function round(value, count) {
  const text = value.toPrecision(count);
  return text.includes("e+") ? Number(text) : text;
}

/** The size and name of the unit that suits a value. */
function scaleOf(figure, value) {
  const scales = SCALES.get(figure.unit);
  if (scales) return scales.find(([size]) => value >= size) ?? scales.at(-1);
  return [1, figure.kind === "rate" ? figure.unit : ""];
}

function quantity(figure, value) {
  if (figure.kind === "error") return value === 0 ? "0" : value.toExponential(1);
  if (figure.kind === "ratio") return value >= 0.1 && value < 10 ? value.toFixed(3) : digits(value, 4);
  // A few bytes of spills or of shared memory matter.
  if (figure.kind === "compile") return value.toLocaleString("en-US") + (figure.unit === "bytes" ? " B" : "");
  const [size, unit] = scaleOf(figure, value);
  return `${digits(value / size)} ${unit}`.trim();
}

function percent(share) {
  return `${(100 * share).toFixed(share < 0.9995 ? 1 : 0)}%`;
}

function signedPercent(before, after) {
  if (before === 0) return "from 0";
  return `${after < before ? "−" : "+"}${percent(Math.abs(after / before - 1))}`;
}

function times(factor) {
  return `${factor >= 0.1 && factor < 9.995 ? factor.toFixed(2) : digits(factor, factor < 1 ? 2 : 3)}×`;
}

function counted(count, noun) {
  return `${count.toLocaleString("en-US")} ${noun}${count === 1 ? "" : "s"}`;
}

function clipped(text, length) {
  const characters = [...text];
  return characters.length > length ? `${characters.slice(0, length - 1).join("")}…` : text;
}

function day(seconds) {
  const date = new Date(seconds * 1000);
  return Number.isNaN(date.getTime()) ? "" : date.toISOString().split("T")[0];
}
