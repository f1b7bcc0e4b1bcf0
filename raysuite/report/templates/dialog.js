const MAX_DIALOG_DOCUMENTS = 8;
const MAX_CONCEPT_DOCUMENTS = 3;
const MAX_COUNTEREXAMPLES = 2;

function formatEffect(effect, weightScale) {
  if (effect === null) return "Not measured";
  const change = (-100 * effect) / weightScale;
  return `If deleted: ${change > 0 ? "+" : ""}${change.toFixed(1)} points`;
}

// A negative weight is evidence against the prediction. `markedIndices` is a set of word indices.
// With `effects`, the weights are already scaled to `weightScale`.
function renderHeatMap(entry, { weights, effects }, markedIndices, weightScale) {
  // Offsets count code points, while string indices count UTF-16 code units.
  const characters = [...entry.text], maxWeight = effects ? weightScale : Math.max(1, ...weights);
  const heatMap = createElement("div", { className: "heat", dir: "auto" });
  let end = 0, renderedEnd = 0;
  weights.forEach((weight, index) => {
    const start = end + entry.gaps[index];
    end = start + entry.lengths[index];
    if (end <= renderedEnd) return; // several tokens can encode one character
    const text = characters.slice(Math.max(start, renderedEnd), end).join("");
    const title = effects ? formatEffect(effects[index], weightScale) : (weight / weightScale).toFixed(3);
    const span = createElement("span", { title }, text);
    span.style.setProperty("--shade", (Math.abs(weight) / maxWeight).toFixed(2));
    span.classList.toggle("against", weight < 0);
    span.classList.toggle("found", markedIndices.has(index));
    span.classList.toggle("aspect", !!entry.aspect && entry.aspect.start < end && start < entry.aspect.end);
    heatMap.append(characters.slice(renderedEnd, start).join(""), span);
    renderedEnd = end;
  });
  heatMap.append(characters.slice(renderedEnd).join(""));
  return heatMap;
}

function renderEvidence({ supporting, opposing, caption }) {
  const lines = Object.entries({ Supporting: supporting, Opposing: opposing })
    .filter(([, entries]) => entries.length)
    .flatMap(([title, entries]) => [
      createElement("b", {}, `${title}:`),
      ...entries.flatMap(([word, change], index) => [index ? ", " : " ", createElement("bdi", {}, word), ` (${change})`]),
      createElement("br"),
    ]);
  return createElement("p", { className: "evidence soft" }, ...lines, caption);
}

function renderDocumentCard({ entry, attribution = entry, markedIndices = new Set() }, weightScale) {
  const details = `${(100 * entry.confidence).toFixed(1)}% confidence · ${entry.corpus}, id ${entry.id}`;
  const title = createElement("h4", {}, `${entry.prediction} `, createElement("small", {}, details));
  if (entry.gold !== null && entry.gold !== entry.prediction) {
    title.append(createElement("small", { className: "mistake" }, ` · labelled ${entry.gold}`));
  }
  const note = entry.truncated ? "Truncated: the model read only a part of the text." : "";
  const heatMap = renderHeatMap(entry, attribution, markedIndices, weightScale);
  const evidence = attribution.evidence ? renderEvidence(attribution.evidence) : "";
  return createElement("div", { className: "card" }, title, heatMap, evidence, createElement("small", {}, note));
}

// Scrolls to the marked word with the largest weight, or without marks to the largest of all.
function scrollToTopWord(heatMap) {
  const spans = [...heatMap.querySelectorAll(heatMap.querySelector(".found") ? ".found" : "span")];
  const getShade = (span) => span.style.getPropertyValue("--shade");
  const [topSpan] = spans.sort((a, b) => getShade(b) - getShade(a));
  heatMap.scrollTop = (topSpan?.offsetTop ?? 0) - heatMap.clientHeight / 2;
}

// Returns the dialog's title, description and documents for a queue row, a concept or a word.
function findDocuments({ rank, concept, label, terms }, documents, wordIds) {
  function findWordIndices(entry) {
    return new Set(terms.flatMap((term) => {
      const ids = (wordIds.has(term) ? [term] : term.split(" ")).map((word) => wordIds.get(word) ?? -1);
      const starts = [...entry.words.keys()].filter((start) => ids.every((id, offset) => entry.words[start + offset] === id));
      return starts.flatMap((start) => ids.map((_, offset) => start + offset));
    }));
  }
  if (rank) {
    const matches = documents.filter((entry) => entry.rank === +rank).map((entry) => ({ entry }));
    return { title: `Row ${rank} of the review queue`, description: "The card starts with the predicted label.", matches };
  }
  // Rows of the review queue are atypical, so they come last.
  const wordMatches = documents
    .map((entry) => ({ entry, markedIndices: findWordIndices(entry) }))
    .filter(({ markedIndices }) => markedIndices.size)
    .sort((a, b) => !!a.entry.rank - !!b.entry.rank);
  if (concept) {
    const labelMatches = wordMatches.filter(({ entry }) => entry.prediction === label);
    const conceptMatches = labelMatches
      .filter(({ entry }) => concept in entry.concepts)
      .map((match) => ({ ...match, attribution: { weights: match.entry.concepts[concept] } }));
    // Older audits can store a concept's attention only for documents without its top words.
    const colourSource = conceptMatches.length ? "this concept's attention" : "the whole model's word weights";
    return {
      title: `Concept ${concept} in documents predicted “${label}”`,
      description: `Colour shows ${colourSource}. The concept's top words are outlined: ${terms.join(", ")}.`,
      matches: conceptMatches.length ? conceptMatches : labelMatches.slice(0, MAX_CONCEPT_DOCUMENTS),
    };
  }
  const hasLabel = ({ entry }) => entry.prediction === label && (entry.gold ?? label) === label;
  const counterexamples = wordMatches.filter((match) => !hasLabel(match)).slice(0, MAX_COUNTEREXAMPLES);
  return {
    title: `“${terms[0]}”`,
    description: `Documents that contain it, with each occurrence outlined. Each card starts with the predicted label.`,
    matches: [...wordMatches.filter(hasLabel).slice(0, MAX_DIALOG_DOCUMENTS - counterexamples.length), ...counterexamples],
  };
}

// An open dialog has its own history entry, so that Back closes it and Forward reopens it.
function enableDialog(dialog, { vocabulary, documents, steps: weightScale }) {
  const wordIds = new Map(vocabulary.map((word, id) => [word, id]));
  const content = dialog.lastElementChild, legend = dialog.querySelector(".legend");
  let currentQuery, isBackPending = false;

  function openDialog(query) {
    currentQuery = query;
    const { title, description, matches } = findDocuments(query, documents, wordIds);
    const fallback = "This page stores no such document. predictions.parquet has the top-ranked words of every row.";
    dialog.querySelector("h3").textContent = title;
    content.replaceChildren(
      createElement("p", { className: "soft" }, matches.length ? description : fallback),
      ...(matches.some((match) => !match.attribution) ? [legend] : []),
      ...matches.map((match) => renderDocumentCard(match, weightScale)),
    );
    if (!dialog.open) dialog.showModal();
    dialog.scrollTop = 0;
    dialog.querySelectorAll(".heat").forEach(scrollToTopWord);
  }

  function synchronizeHistory() {
    if (isBackPending) return;
    if (dialog.open) {
      history[history.state?.query ? "replaceState" : "pushState"]({ query: currentQuery }, "");
    } else if (history.state?.query) {
      isBackPending = true;
      history.back();
    }
  }

  addEventListener("popstate", ({ state }) => {
    if (isBackPending) {
      // history.back() is asynchronous, and another dialog may have opened since the call.
      isBackPending = false;
      synchronizeHistory();
    } else if (state?.query) openDialog(state.query);
    else dialog.close();
  });
  dialog.addEventListener("close", synchronizeHistory);
  document.querySelector("main").addEventListener("click", ({ target }) => {
    if (target === dialog || target.matches("dialog button")) return dialog.close();
    if (!target.matches("button[data-label], button[data-rank]")) return;
    const termElements = target.dataset.concept ? target.closest(".concept").querySelectorAll(".word") : [target];
    openDialog({ ...target.dataset, terms: [...termElements].map((element) => element.textContent) });
    synchronizeHistory();
  });
  if (history.state?.query) openDialog(history.state.query);
}
