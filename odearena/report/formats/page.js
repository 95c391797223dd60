"use strict";

const form = document.getElementById("filter");
const all = (selector, within = document) => [...within.querySelectorAll(selector)];
const tables = all(".table").map((box) => ({
  box,
  body: box.querySelector("tbody"),
  rows: all("tbody tr", box), // in the order of the exports
  heading: [box.closest(".part").querySelector("h2"), box.querySelector("h3")]
    .map((each) => each.textContent)
    .join(" "),
}));

// A table that is wider than its place is set tighter, or else stacked, so no column is cut off.
function fit() {
  const boxes = all(".fitted");
  const overflowing = () => boxes.filter((box) => box.scrollWidth > box.clientWidth);
  const position = window.scrollY;
  boxes.forEach((box) => box.classList.remove("tight", "stacked"));
  overflowing().forEach((box) => box.classList.add("tight"));
  overflowing().forEach(stack);
  window.scrollTo(0, position);
}

function stack(box) {
  const labels = all("thead th", box).map((header) => header.textContent);
  for (const cell of all("td:not([data-label])", box)) {
    cell.dataset.label = labels[cell.cellIndex] ?? "";
  }
  box.classList.replace("tight", "stacked");
}

// Numbers come before words, and empty cells last, in either direction.
function sort(table, header) {
  const direction = header.getAttribute("aria-sort") === "ascending" ? -1 : 1;
  all("th", table.box).forEach((each) => each.removeAttribute("aria-sort"));
  header.setAttribute("aria-sort", direction > 0 ? "ascending" : "descending");
  const kind = (cell) => (cell.dataset.value ? 0 : cell.textContent ? 1 : 2);
  const order = (a, b) =>
    a.dataset.value
      ? a.dataset.value - b.dataset.value
      : a.textContent.localeCompare(b.textContent, "en", { numeric: true });
  const sorted = [...table.rows].sort((...rows) => {
    const [a, b] = rows.map((row) => row.cells[header.cellIndex]);
    return kind(a) - kind(b) || direction * order(a, b);
  });
  table.body.append(...sorted);
  fit();
}

function filter() {
  const { part, status, words, count } = form.elements;
  const wanted = words.value.toLowerCase().split(/\s+/).filter(Boolean);
  let shown = 0;
  for (const { box, rows, heading } of tables) {
    const inPart = !part.value || box.closest(".part").id === part.value;
    for (const row of rows) {
      const text = [heading, ...[...row.cells].map((cell) => cell.textContent)].join(" ").toLowerCase();
      const matches = wanted.every((word) => text.includes(word));
      row.hidden = !(inPart && matches && (!status.value || row.dataset.status === status.value));
      shown += !row.hidden;
    }
    box.hidden = rows.every((row) => row.hidden);
  }
  all(".part").forEach((each) => (each.hidden = all(".table", each).every((box) => box.hidden)));
  all(".figures").forEach((each) => (each.hidden = wanted.length > 0 || status.value !== ""));
  count.value = `${shown} of ${tables.reduce((sum, { rows }) => sum + rows.length, 0)} rows`;
  fit();
}

function save(table, suffix) {
  const [head, lines, foot] = JSON.parse(table.box.querySelector("script").textContent)[suffix];
  const shown = [...table.body.rows].filter((row) => !row.hidden);
  const text = [head, ...shown.map((row) => lines[table.rows.indexOf(row)]), foot].filter(Boolean);
  const link = document.createElement("a");
  link.href = URL.createObjectURL(new Blob([text.join("\n") + "\n"], { type: "text/plain" }));
  link.download = `${table.box.dataset.name}.${suffix}`;
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 60000);
}

for (const table of tables) {
  all("th", table.box).forEach((header) => header.addEventListener("click", () => sort(table, header)));
  all(".export button", table.box).forEach((button) =>
    button.addEventListener("click", () => save(table, button.value)),
  );
  table.box.querySelector(".export").hidden = false;
}
for (const figure of all("figure")) {
  figure.addEventListener("click", () => figure.classList.toggle("large"));
  figure.addEventListener("keydown", (event) => event.key === "Enter" && figure.click());
}
let fittedWidth = window.innerWidth;
window.addEventListener("resize", () => {
  // A phone changes the window's height while it scrolls.
  if (window.innerWidth !== fittedWidth) fit();
  fittedWidth = window.innerWidth;
});
window.addEventListener("beforeprint", fit);
all("details").forEach((each) => each.addEventListener("toggle", fit));
if (form) {
  const statuses = new Set(all("tr[data-status]").map((row) => row.dataset.status));
  statuses.forEach((each) => form.elements.status.add(new Option(each)));
  form.addEventListener("input", filter);
  form.addEventListener("submit", (event) => event.preventDefault());
  // A link from an answer must not lead to a part that is filtered away.
  all('a[href^="#part-"]').forEach((link) => link.addEventListener("click", () => (form.reset(), filter())));
  form.hidden = false;
  filter();
} else {
  fit();
}
