// Sorting, copying and saving. embedding.js also calls saveSvg.
"use strict";

const PNG_SCALE = 3;
const collator = new Intl.Collator("en", { numeric: true });

/** Download `url` under a name that starts with the page's subject, such as "leiden". */
function saveFile(name, extension, url) {
  const stem = `${document.body.dataset.subject} ${name}`.trim().replace(/[^\p{L}\p{N}+-]+/gu, "_");
  Object.assign(document.createElement("a"), { download: `${stem}.${extension}`, href: url }).click();
}

/** Save the rows in their order on screen. Excel reads UTF-8 only after a byte order mark. */
function saveTable(container) {
  const lines = [...container.querySelectorAll("tr")].map((row) => `${row.dataset.csv}\r\n`);
  const blob = new Blob(["\ufeff", ...lines], { type: "text/csv" });
  saveFile(container.dataset.table, "csv", URL.createObjectURL(blob));
}

/** Save the SVG image at `url` as it is, or rasterised if `format` is "png". */
async function saveSvg(name, url, format) {
  if (format === "svg") return saveFile(name, format, url);
  const image = Object.assign(new Image(), { src: url });
  await image.decode();
  const canvas = document.createElement("canvas");
  canvas.width = PNG_SCALE * image.naturalWidth;
  canvas.height = PNG_SCALE * image.naturalHeight;
  canvas.getContext("2d").drawImage(image, 0, 0, canvas.width, canvas.height);
  canvas.toBlob((blob) => saveFile(name, format, URL.createObjectURL(blob)));
}

/** Return the value of a cell such as "1,200", "-∞", "40%" or "25 of 33". */
function parseNumber(text) {
  const plainText = text.replaceAll(",", "").replace("∞", "Infinity");
  const [numerator, denominator = 1] = plainText.split(/\/| of /).map(parseFloat);
  return numerator / denominator;
}

function sortTable(heading) {
  const sign = heading.ariaSort === "ascending" ? -1 : 1;
  for (const sibling of heading.parentNode.children) sibling.ariaSort = null;
  heading.ariaSort = sign > 0 ? "ascending" : "descending";
  const isNumeric = heading.classList.contains("number");
  const compareRows = (...rows) => {
    const [first, second] = rows.map((row) => row.cells[heading.cellIndex].textContent);
    if (!first || !second) return !first - !second; // Empty cells are last in either direction.
    const difference = isNumeric ? parseNumber(first) - parseNumber(second) : NaN;
    return sign * (Number.isNaN(difference) ? collator.compare(first, second) : difference);
  };
  const body = heading.closest("table").tBodies[0];
  body.append(...[...body.rows].sort(compareRows));
}

async function copyMethods() {
  const paragraph = document.getElementById("methods-text");
  const status = document.getElementById("copy-status");
  try {
    await navigator.clipboard.writeText(paragraph.textContent);
    status.textContent = "Copied.";
  } catch {
    // The clipboard is unavailable over plain HTTP and in sandboxed frames.
    getSelection().selectAllChildren(paragraph);
    status.textContent = "The browser blocks the clipboard. The text is selected: copy it by hand.";
  }
}

document.addEventListener("click", ({ target }) => {
  if (target.closest("th")) sortTable(target.closest("th"));
  else if (target.id === "copy-methods") copyMethods();
  else if (target.matches(".save-table")) saveTable(target.closest(".table"));
  else if (target.matches(".static [data-export]")) {
    const figure = target.closest("figure");
    saveSvg(figure.dataset.name, figure.querySelector("img").src, target.dataset.export);
  }
});
