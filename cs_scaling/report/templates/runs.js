// Sorting and filtering the table of runs. The page reads the same without it.
const table = document.getElementById("runs");
const rows = [...table.tBodies[0].rows];
const headers = [...table.tHead.rows[0].cells];
const filter = document.getElementById("filter");
const texts = rows.map((row) => [...row.cells].map((cell) => cell.textContent).join(" ").toLowerCase());

filter.parentElement.hidden = false;
filter.addEventListener("input", () => {
  const words = filter.value.toLowerCase().split(/\s+/).filter(Boolean);
  rows.forEach((row, index) => (row.hidden = !words.every((word) => texts[index].includes(word))));
  const shown = rows.filter((row) => !row.hidden).length;
  document.getElementById("shown").value = words.length ? `${shown} of ${rows.length}` : "";
});

const collator = new Intl.Collator("en", { numeric: true });
headers.forEach((header, column) =>
  header.addEventListener("click", () => {
    const sign = header.getAttribute("aria-sort") === "ascending" ? -1 : 1;
    headers.forEach((other) => other.removeAttribute("aria-sort"));
    header.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
    const order = (a, b) => {
      if (!a.textContent || !b.textContent) return !a.textContent - !b.textContent; // blanks go last either way
      if (a.dataset.n && b.dataset.n) return sign * (a.dataset.n - b.dataset.n);
      return sign * collator.compare(a.textContent, b.textContent);
    };
    table.tBodies[0].replaceChildren(...[...rows].sort((a, b) => order(a.cells[column], b.cells[column])));
  }),
);
