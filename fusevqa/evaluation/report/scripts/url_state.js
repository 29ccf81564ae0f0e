// Stores form state in the URL fragment, as in #/gallery?right=ours&text=dog. It stores labels and
// not indices, so a URL also applies to a later report of the same systems. The slash prevents a
// match with an element id, which would make the browser scroll and move the focus on Back.
//
// The URL is the only source of form state. The forms set autocomplete="off", because otherwise the
// browser would restore their values asynchronously after Back, without firing an event.

const views = [];

const listControls = (form) => [...form.elements].filter((control) => control.name);

function hasDefaultValue(control) {
  if (!control.options) return !control.value;
  const defaultIndex = [...control.options].findIndex((option) => option.defaultSelected);
  return control.selectedIndex === Math.max(defaultIndex, 0);
}

function serializeForms() {
  const controls = views.flatMap(({ form }) => listControls(form));
  return new URLSearchParams(controls.filter((control) => !hasDefaultValue(control)).map((control) =>
    [control.name, control.selectedOptions?.[0].textContent ?? control.value]));
}

// Returns false if the control has no option with this label.
function setControlValue(control, value) {
  if (!control.options) {
    control.value = value;
    return true;
  }
  // Search from the end, because a system may be named "Any".
  const index = [...control.options].findLastIndex((option) => option.textContent === value);
  if (index >= 0) control.selectedIndex = index;
  return index >= 0;
}

function updateView(view, unknownValues = []) {
  view.warning.hidden = !unknownValues.length;
  view.warning.textContent = unknownValues.length
    ? `The URL names ${unknownValues.join(" and ")}, which this report does not have.` : "";
  const state = JSON.stringify([...new FormData(view.form)]);
  if (state !== view.renderedState) view.render();
  view.renderedState = state;
}

// Adds a history entry. Consecutive keystrokes share one entry.
function saveToHistory(section, { isTyping = false } = {}) {
  const query = String(serializeForms());
  const fragment = `#/${section.id}${query && "?"}${query}`;
  const isNewEntry = fragment !== location.hash && !(isTyping && history.state?.isTyping);
  history[isNewEntry ? "pushState" : "replaceState"]({ isTyping }, "", fragment);
}

// Calls `render` whenever the form's state changes.
function bindForm(form, render) {
  const view = { form, render, warning: createElement("p", "note") };
  views.push(view);
  form.after(view.warning);
  form.addEventListener("submit", (event) => event.preventDefault());
  form.addEventListener("input", (event) => {
    updateView(view);
    saveToHistory(form.closest("section"), { isTyping: event.target.type === "search" });
  });
}

function restoreFromUrl() {
  const [, sectionId, query] = location.hash.match(/^#?\/?([^?]*)\??(.*)/);
  const parameters = new URLSearchParams(query);
  for (const view of views) {
    view.form.reset();
    const unknownValues = [];
    for (const control of listControls(view.form)) {
      const value = parameters.get(control.name);
      if (value !== null && !setControlValue(control, value)) unknownValues.push(`"${value}"`);
    }
    updateView(view, unknownValues);
  }
  // For a history entry that was visited before, the browser restores the scroll position.
  if (history.state === null) {
    if (sectionId) getById(sectionId)?.scrollIntoView();
    history.replaceState({}, "", location.hash.replace(/^#\/?/, "#/"));
  }
}

function initUrlState() {
  for (const link of document.querySelectorAll("nav a")) {
    link.addEventListener("click", (event) => {
      if (event.ctrlKey || event.metaKey || event.shiftKey) return;
      event.preventDefault();  // Following the link would drop the query from the fragment.
      const section = document.querySelector(link.hash);
      saveToHistory(section);
      section.tabIndex = -1;
      section.focus({ preventScroll: true });
      section.scrollIntoView();
    });
  }
  addEventListener("popstate", restoreFromUrl);
  restoreFromUrl();
}
