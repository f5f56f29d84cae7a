// Lets names break only where that leaves them readable. A short one, such as gpu-node-2/1, stays on one line
// unless its box is narrow. A long one, such as a task's dotted path, breaks between its parts.
const LONGEST_KEPT = 26;
const walker = document.createTreeWalker(document.body, NodeFilter.SHOW_TEXT);
const texts = [];
while (walker.nextNode()) if (!walker.currentNode.parentElement.closest("script, noscript, .u-value")) texts.push(walker.currentNode);
for (const text of texts) {
  const isNarrow = text.parentElement.closest(".stage, .tile, .waterfall, .u-legend");
  const nodes = (word) => {
    if (isNarrow || word.length > LONGEST_KEPT) {
      return word.split(/(?<=\w[./](?=[a-z{])|[^./_]{6}_)/i).flatMap((part, at) => (at ? [document.createElement("wbr"), part] : [part]));
    }
    return /[-/]\w/.test(word) ? Object.assign(document.createElement("span"), { className: "name", textContent: word }) : word;
  };
  const all = text.data.split(/(\s+)/).flatMap(nodes);
  if (all.some((node) => node instanceof Node)) text.replaceWith(...all);
}
