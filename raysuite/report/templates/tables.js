const MAX_ROWS_WITHOUT_FILTER = 10;
const MAX_STACKING_WIDTH = 700;

function isNumericColumn(table, columnIndex) {
  return "value" in table.tBodies[0].rows[0].cells[columnIndex].dataset;
}

function enableSorting(table) {
  const body = table.tBodies[0], headers = [...table.tHead.rows[0].cells];
  if (!body.rows.length) return;
  const collator = new Intl.Collator(undefined, { numeric: true });
  headers.forEach((header, columnIndex) => {
    header.append(createElement("button", { className: "sort" }, ...header.childNodes));
    header.onclick = () => {
      const isNumeric = isNumericColumn(table, columnIndex);
      const previousOrder = header.getAttribute("aria-sort");
      const isDescending = previousOrder ? previousOrder === "ascending" : isNumeric;
      headers.forEach((other) => other.removeAttribute("aria-sort"));
      header.setAttribute("aria-sort", isDescending ? "descending" : "ascending");
      const getKey = (row) => row.cells[columnIndex].dataset.value ?? row.cells[columnIndex].textContent;
      const compare = (a, b) => (isNumeric ? getKey(a) - getKey(b) : collator.compare(getKey(a), getKey(b)));
      // Cells without a value stay last in both orders.
      body.append(...[...body.rows].sort((a, b) => !getKey(a) - !getKey(b) || (isDescending ? compare(b, a) : compare(a, b))));
    };
  });
}

// The filter searches one column, so that a query for a word cannot match a label or a test result.
function enableFiltering(table) {
  const rows = [...table.tBodies[0].rows];
  if (rows.length <= MAX_ROWS_WITHOUT_FILTER) return;
  const frame = createElement("div", { className: "rows" });
  table.before(frame);
  frame.append(table);
  const headers = [...table.tHead.rows[0].cells].filter((header) => !isNumericColumn(table, header.cellIndex));
  if (!headers.length) return;

  const input = createElement("input", { type: "search", placeholder: "Filter", ariaLabel: "Filter the rows", autocomplete: "off" });
  const options = headers.map((header) => new Option(header.textContent, header.cellIndex));
  const menu = createElement("select", { ariaLabel: "Column to filter", autocomplete: "off" }, ...options);
  menu.value = (table.querySelector("[data-filter-default]") ?? table.querySelector("td.text") ?? headers[0]).cellIndex;
  const status = createElement("span", { className: "soft", role: "status" });
  function applyFilter() {
    const terms = input.value.toLowerCase().split(/\s+/);
    for (const row of rows) {
      const text = row.cells[menu.value].textContent.toLowerCase();
      row.hidden = !terms.every((term) => text.includes(term));
    }
    const matchCount = rows.filter((row) => !row.hidden).length;
    status.textContent = matchCount
      ? `${matchCount} of ${rows.length} rows`
      : `None of these ${rows.length} rows has “${input.value.trim()}” in the column ${menu.selectedOptions[0].text}.`;
  }
  input.oninput = menu.onchange = applyFilter;
  frame.before(createElement("div", { className: "filter" }, input, createElement("label", {}, "in ", menu), status));
  applyFilter();
}

// Copies to each cell the titles of all header cells above it, which the stacked layout displays.
function setColumnTitles(table) {
  const titles = [];
  for (const row of table.rows) {
    const isHeader = !row.querySelector("td");
    row.classList.toggle("header", isHeader);
    let columnIndex = 0;
    for (const cell of row.cells) {
      if (!isHeader) cell.dataset.column = titles[columnIndex]?.filter(Boolean).join(": ") ?? "";
      for (const end = columnIndex + cell.colSpan; columnIndex < end; columnIndex++) {
        if (isHeader) (titles[columnIndex] ??= []).push(cell.textContent.trim());
      }
    }
  }
}

// A table that overflows becomes one block per row on a phone. Otherwise it gets a scroll hint.
function enableResponsiveLayout(tables) {
  const hints = tables.map((table) => {
    const hint = createElement("p", { className: "scroll-hint", hidden: true }, "Scroll sideways for more columns →");
    (table.parentElement.matches(".rows") ? table.parentElement : table).before(hint);
    setColumnTitles(table);
    return hint;
  });
  function isOverflowing(table) {
    const container = table.closest(".rows, .card") ?? table.parentElement;
    return container.scrollWidth > container.clientWidth + 1 && table.offsetWidth > container.clientWidth - 32;
  }
  let layoutWidth;
  function updateLayout() {
    layoutWidth = innerWidth;
    // Reads and writes are separate loops, so that the browser computes the layout only twice.
    tables.forEach((table) => table.classList.remove("stacked-rows"));
    const overflows = tables.map(isOverflowing);
    tables.forEach((table, index) => {
      const canStack = innerWidth <= MAX_STACKING_WIDTH && !table.matches(".matrix, .confusion, .bars");
      table.classList.toggle("stacked-rows", overflows[index] && canStack);
      hints[index].hidden = !overflows[index] || canStack;
    });
  }
  // Phones also fire resize when their address bar collapses, which changes only the height.
  addEventListener("resize", () => innerWidth !== layoutWidth && updateLayout());
  addEventListener("toggle", ({ target }) => target.open && target.querySelector("table") && requestAnimationFrame(updateLayout), true);
  updateLayout();
}
