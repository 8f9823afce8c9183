const table = document.getElementById("tensors");
const headings = [...table.tHead.rows[0].cells];
headings.forEach((heading, column) => heading.addEventListener("click", () => {
  const sign = heading.getAttribute("aria-sort") === "ascending" ? -1 : 1;
  headings.forEach(other => other.removeAttribute("aria-sort"));
  heading.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
  const key = cell => "key" in cell.dataset ? Number(cell.dataset.key) : cell.textContent;
  const rows = [...table.tBodies[0].rows].map(row => [key(row.cells[column]), row]);
  rows.sort(([a], [b]) => sign * ((a > b) - (a < b)));
  const body = document.createElement("tbody");
  rows.forEach(([, row]) => body.append(row));
  table.tBodies[0].replaceWith(body);
}));
