// The selection is a set of words. Browsers restore checkboxes by position, which sorting changes,
// so the checkboxes have autocomplete="off" and only display the set.
function enableWordSelection(bar) {
  const checkboxes = [...document.querySelectorAll("input[type=checkbox]")];
  const storageKey = `raysuite-selection:${location.pathname}`;
  const selectedWords = new Set();
  const saveLink = bar.querySelector("a");
  // A second link follows the last changed checkbox, so that one Tab reaches Save from any row.
  const inlineSaveLink = createElement("a", { className: "inline-save", download: saveLink.download, ariaLabel: saveLink.textContent });

  function accessStorage(operation) {
    try {
      operation(sessionStorage);
    } catch {
      // A notebook's sandboxed frame has no storage. The selection then lasts until it reloads.
    }
  }

  function renderSelection() {
    const text = [...selectedWords].map((word) => `${word}\n`).join("");
    for (const checkbox of checkboxes) checkbox.checked = selectedWords.has(checkbox.value);
    bar.hidden = inlineSaveLink.hidden = !text;
    bar.querySelector("output").value = `${selectedWords.size} selected: ${[...selectedWords].join(", ")}`;
    saveLink.href = inlineSaveLink.href = `data:text/plain;charset=utf-8,${encodeURIComponent(text)}`;
    reserveBarHeight();
  }

  function reserveBarHeight() {
    document.documentElement.style.setProperty("--bar-height", `${bar.offsetHeight}px`);
  }

  function revealElement(element) {
    // Scrolling between a mouse press and its release would move the target of the click.
    if (element.matches(":focus-visible") && !element.closest("#list, dialog, .inline-save")) element.scrollIntoView({ block: "nearest" });
  }

  for (const checkbox of checkboxes) {
    checkbox.onchange = () => {
      selectedWords[checkbox.checked ? "add" : "delete"](checkbox.value);
      accessStorage((storage) => storage.setItem(storageKey, JSON.stringify([...selectedWords])));
      checkbox.after(inlineSaveLink);
      renderSelection();
      revealElement(checkbox);
    };
  }
  addEventListener("focusin", ({ target }) => revealElement(target));
  addEventListener("resize", reserveBarHeight);
  accessStorage((storage) => {
    // The report at this path may have been replaced by one with other words.
    const availableWords = new Set(checkboxes.map((checkbox) => checkbox.value));
    for (const word of JSON.parse(storage.getItem(storageKey)) ?? []) if (availableWords.has(word)) selectedWords.add(word);
  });
  renderSelection();
}
