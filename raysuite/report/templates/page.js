// Users' text is only ever inserted as text nodes, never as markup.
"use strict";

function createElement(tagName, properties, ...children) {
  const element = Object.assign(document.createElement(tagName), properties);
  element.append(...children);
  return element;
}

{% include "tables.js" %}

{% include "dialog.js" %}

{% include "selection.js" %}

for (const table of document.querySelectorAll("table.sortable")) {
  enableSorting(table);
  enableFiltering(table);
}
enableResponsiveLayout([...document.querySelectorAll("table")]);
const galleryElement = document.getElementById("gallery");
if (galleryElement) {
  enableDialog(document.querySelector("dialog"), JSON.parse(galleryElement.textContent));
  enableWordSelection(document.getElementById("list"));
}
