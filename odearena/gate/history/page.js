"use strict";

const { points, groups, rows, steps } = JSON.parse(document.getElementById("data").textContent);
const all = (selector) => [...document.querySelectorAll(selector)];
const [filter, view, more] = ["filter", "view", "more"].map((id) => document.getElementById(id));
const [cards, lines] = [all("#curves article"), all("#steps tbody tr")];
const [HEIGHT, LEFT, TOP, BOTTOM] = [190, 62, 10, 150];
const inView = new Set();
let mostLines = 15;

function shape(parent, tag, attributes, text = "") {
  const made = document.createElementNS("http://www.w3.org/2000/svg", tag);
  Object.entries(attributes).forEach(([name, value]) => made.setAttribute(name, value));
  made.textContent = text;
  return parent.appendChild(made);
}

function shown(value, group) {
  const short = (x) => +x.toPrecision(3);
  if (group === "ratio") return `×${value >= 0.1 && value < 10 ? value.toFixed(2) : short(value)}`;
  if (group === "error") return value.toExponential(1);
  if (group === "memory") return `${short(value)} MB`;
  if (group === "work") return Math.round(value).toLocaleString("en");
  const [unit, size] = value >= 1 ? ["s", 1] : value >= 1e-3 ? ["ms", 1e-3] : ["µs", 1e-6];
  return `${short(value / size)} ${unit}`;
}

// Each point is [value, low, high, origin], or null.
function curve(row, check) {
  const [values, ratios] = [row.values[check] ?? [], row.ratios[check]];
  const isRatio = (k) => ratios?.value[k] != null;
  const origin = ratios?.origin.findLast((each) => each != null);
  // Beside stored runs the axis is in seconds, and a ratio multiplies its origin's time.
  const inSeconds = values.some((value, k) => value != null && !isRatio(k));
  const least = { error: 1e-17, memory: 1, work: 1 }[groups[check]] ?? 0; // a log axis has no 0
  const at = points.map((_, k) => {
    if (!isRatio(k)) return values[k] == null ? null : [...Array(3).fill(Math.max(values[k], least)), -1];
    const scale = inSeconds ? values[ratios.origin[k]] : 1;
    return [...["value", "low", "high"].map((part) => scale * ratios[part][k]), ratios.origin[k]];
  });
  return { at, group: origin == null || inSeconds ? groups[check] : "ratio" };
}

function described(row, check, k) {
  const [point, value, ratios] = [points[k], row.values[check]?.[k], row.ratios[check]];
  const parts = [row.status[k] || "not measured"];
  if (ratios?.value[k] != null && ratios.origin[k] !== k) {
    const [ratio, low, high] = ["value", "low", "high"].map((part) => shown(ratios[part][k], "ratio"));
    parts.push(`${ratio} [${low.slice(1)}, ${high.slice(1)}] of ${points[ratios.origin[k]].name}`);
  }
  if (value != null) {
    const where = groups[check] === "time" && point.machine ? ` on ${point.machine}` : "";
    parts.push(shown(value, groups[check]) + where);
  }
  return `${point.name}, ${point.day}: ${parts.join(", ")}. ${point.about}`;
}

// Stretches of points that belong together, as [first, last].
function stretches(first, kindOf) {
  const found = [];
  for (let k = first; k < points.length; k++) {
    if (kindOf(k) == null) continue;
    if (k > first && kindOf(k) === kindOf(k - 1)) found.at(-1)[1] = k;
    else found.push([k, k]);
  }
  return found;
}

// Powers of ten over a wide range, and otherwise multiples of 1, 2 or 5 times such a power.
function ticks(low, high, group) {
  const multiples = (from, to, step) =>
    Array.from({ length: Math.floor(to / step) - Math.ceil(from / step) + 1 }, (_, k) => (Math.ceil(from / step) + k) * step);
  const [from, to] = [Math.log10(low), Math.log10(high)];
  if (to - from > 1.3) return multiples(from, to, Math.ceil((to - from) / 5)).map((power) => 10 ** power);
  const least = Math.max((high - low) / 5, group === "work" ? 1 : 0);
  const step = [1, 2, 5, 10].map((each) => each * 10 ** Math.floor(Math.log10(least))).find((each) => each >= least);
  return multiples(low, high, step);
}

function drawAxes(svg, { x, y, first, low, high, width }, group) {
  for (const level of low < high ? ticks(low, high, group) : []) {
    shape(svg, "line", { class: "grid", x1: LEFT, x2: width, y1: y(level), y2: y(level) });
    shape(svg, "text", { x: LEFT - 6, y: y(level) + 4, "text-anchor": "end" }, shown(level, group));
  }
  const count = points.length - first;
  for (let k = first; k < points.length; k += Math.ceil(count / Math.floor(width / 120))) {
    if (k === first || x(k) < width - 70) shape(svg, "text", { x: x(k - 0.5), y: HEIGHT - 10 }, points[k].name.slice(0, 8));
  }
}

function draw(card) {
  const place = cards.indexOf(card);
  const [row, plot, readout] = [rows[place], card.querySelector(".plot"), card.querySelector(".readout")];
  const check = view.check.value === "error" ? row.error : view.check.value;
  const { at, group } = curve(row, check);
  const first = Math.max(0, points.length - (+view.span.value || points.length));
  const known = at.slice(first).filter(Boolean);
  const [least, most] = [Math.min(...known.map((p) => p[1])), Math.max(...known.map((p) => p[2]))];
  const margin = Math.max((most / least) ** 0.08, (group === "error" ? 3 : 1.3) ** 0.5 / (most / least) ** 0.5);
  const [low, high, width] = [least / margin, most * margin, plot.clientWidth];
  const x = (k) => LEFT + ((width - LEFT) * (k - first + 0.5)) / (points.length - first);
  const y = (value) => BOTTOM - ((BOTTOM - TOP) * Math.log(value / low)) / Math.log(high / low);
  const spot = (k, part) => `${x(k).toFixed(1)},${y(at[k][part]).toFixed(1)}`;
  const span = (from, to) => ({ x: x(from - 0.5), width: Math.max(x(to + 0.5) - x(from - 0.5), 2) });

  plot.replaceChildren();
  const svg = shape(plot, "svg", { width, height: HEIGHT, role: "img", "aria-label": `${check} over time` });
  drawAxes(svg, { x, y, first, low, high, width }, group);
  if (!known.length) shape(svg, "text", { x: LEFT, y: 80 }, "This row has no such measure.");
  for (const [from, to] of stretches(first, (k) => at[k]?.[3])) {
    const ks = Array.from({ length: to - from + 1 }, (_, k) => from + k);
    const edge = [...ks.map((k) => spot(k, 1)), ...[...ks].reverse().map((k) => spot(k, 2))];
    if (at[from][3] >= 0) shape(svg, "polygon", { class: "band", points: edge.join(" ") });
    shape(svg, "polyline", { class: "line", points: ks.map((k) => spot(k, 0)).join(" ") });
    if (known.length <= 60 || from === to) shape(svg, "path", { class: "dots", d: ks.map((k) => `M${spot(k, 0)}h0`).join("") });
  }
  for (const [from, to] of stretches(first, (k) => row.status[k] || null)) {
    shape(svg, "rect", { class: "strip", "data-status": row.status[from], ...span(from, to), y: BOTTOM + 6, height: 7 });
  }
  for (const [own, name, since, k, verdict] of steps) {
    if (own !== place || name !== check || k < first || !at[k]) continue;
    if (verdict === "creep") shape(svg, "rect", { class: "tint", ...span(Math.max(since + 1, first), k), y: TOP, height: BOTTOM - TOP });
    else shape(svg, "circle", { class: `ring ${verdict}`, cx: x(k), cy: y(at[k][0]), r: 7 });
  }

  const cursor = shape(svg, "line", { class: "cursor", y1: TOP, y2: BOTTOM + 13 });
  let current;
  const point = (k) => {
    current = Math.min(Math.max(Math.round(k), first), points.length - 1);
    ["x1", "x2"].forEach((name) => cursor.setAttribute(name, x(current)));
    readout.textContent = described(row, check, current);
  };
  point(row.status.findLastIndex(Boolean));
  plot.onpointermove = (event) => point(first + (event.clientX - svg.getBoundingClientRect().left - x(first)) / (x(1) - x(0)));
  plot.onkeydown = (event) => point(current + ({ ArrowLeft: -1, ArrowRight: 1 }[event.key] ?? 0));
}

function applyFilter() {
  const wanted = filter.words.value.toLowerCase().split(/\s+/).filter(Boolean);
  const stepped = new Set(steps.map(([place]) => place));
  cards.forEach((card, place) => {
    const text = card.querySelector("h3").textContent.toLowerCase();
    card.hidden = !wanted.every((word) => text.includes(word)) || (filter.stepped.checked && !stepped.has(place));
  });
  let matching = 0;
  lines.forEach((line) => (line.hidden = cards[line.dataset.row].hidden || ++matching > mostLines));
  if (more) Object.assign(more, { hidden: matching <= mostLines, textContent: `Show all ${matching} steps` });
  filter.count.value = `${cards.filter((card) => !card.hidden).length} of ${cards.length} rows`;
}

// Only the curves near the window are drawn, so that the page opens at once however many there are.
const watcher = new IntersectionObserver(
  (entries) =>
    entries.forEach(({ target, isIntersecting }) => (isIntersecting ? (inView.add(target), draw(target)) : inView.delete(target))),
  { rootMargin: "600px" },
);
const redraw = () => inView.forEach((card) => card.hidden || draw(card));
cards.forEach((card) => watcher.observe(card));
filter.addEventListener("input", applyFilter);
view.addEventListener("input", redraw);
window.addEventListener("resize", redraw);
more?.addEventListener("click", () => ((mostLines = Infinity), applyFilter()));
for (const line of lines) {
  line.querySelector("a").addEventListener("click", () => {
    [view.check.value, view.span.value] = [line.dataset.check === "status" ? "error" : line.dataset.check, ""];
    redraw();
  });
}
for (const form of [filter, view]) {
  form.addEventListener("submit", (event) => event.preventDefault());
  form.hidden = false;
}
applyFilter();
