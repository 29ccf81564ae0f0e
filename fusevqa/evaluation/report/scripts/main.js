// The Copy buttons, and the entry point.

function initCopyButtons(snippet) {
  const sources = snippet.querySelectorAll("pre");
  const status = snippet.querySelector("[role=status]");
  snippet.querySelectorAll("button").forEach((button, index) => {
    button.addEventListener("click", async () => {
      try {
        await navigator.clipboard.writeText(sources[index].textContent);
        status.textContent = "Copied.";
      } catch {
        // The Clipboard API is unavailable over plain HTTP, so select the text instead.
        snippet.querySelector("details").open = true;
        getSelection().selectAllChildren(sources[index]);
        status.textContent = "It is selected. Press Ctrl+C or \u2318C.";
      }
    });
    button.addEventListener("blur", () => status.replaceChildren());
  });
}

if (document.forms.pair) initTypeChart(document.forms.pair);
if (document.forms.filters) initGallery(document.forms.filters);
document.querySelectorAll(".snippet").forEach(initCopyButtons);
initUrlState();
