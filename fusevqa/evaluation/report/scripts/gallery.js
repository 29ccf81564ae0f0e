// The gallery: search, cards, the lightbox, and filters with pagination.

const CARDS_PER_PAGE = 8;

// Search matches whole words in any order, or an id.

// These scripts have no spaces between words, so each character is one token.
const UNSPACED_CHARACTER = /[\p{sc=Han}\p{sc=Hiragana}\p{sc=Katakana}\p{sc=Thai}]/gu;
const TOKEN = /[\p{L}\p{M}\p{N}]+(?:(?<=\d)[.,]\d+)*|\S/gu;
const OUTER_PUNCTUATION = /^[("'\u201c]+|[)"'\u201d.,;:?!]+$/g;

const normalizeText = (text) => text.normalize("NFKC").toLowerCase().replaceAll("\u2019", "'");

// "A t-shirt?" becomes " a t - shirt ? ", so a substring search matches whole tokens only.
function tokenizeText(text) {
  const tokens = normalizeText(text).replace(UNSPACED_CHARACTER, " $& ").match(TOKEN) ?? [];
  return ` ${tokens.join(" ")} `;
}

function buildSearchIndex({ id, text, answers, references }, imageNames) {
  const texts = [text, ...answers, ...references.map(([answer]) => answer)];
  return {
    ids: new Set([id, ...imageNames].map(normalizeText)),
    tokens: texts.map(tokenizeText).join("\n"),
  };
}

// Returns a predicate on the result of `buildSearchIndex`.
function compileQuery(query) {
  const fullQuery = normalizeText(query).trim();  // An image name may contain spaces.
  const terms = fullQuery.split(/\s+/).filter(Boolean)
    .map((term) => ({ id: term, token: tokenizeText(term.replace(OUTER_PUNCTUATION, "") || term) }));
  return ({ ids, tokens }) =>
    ids.has(fullQuery) || terms.every(({ id, token }) => ids.has(id) || tokens.includes(token));
}

// Cards

function renderAnswer({ answers, scores, confidences }, system) {
  const details = [
    scores[system] % 100 && `scores ${scores[system]}`,
    confidences[system] && `${confidences[system]} sure`,
  ].filter(Boolean).join(", ");
  return createElement("dd", scores[system] >= pageData.minCorrectScore ? "right" : "wrong",
    createElement("span", "answer", answers[system]),
    createElement("small", "", details && ` (${details})`));
}

function renderQuestion(question) {
  const { id, text, types, references } = question;
  const referenceTexts = references.map(([answer, count]) => count > 1 ? `${answer} \u00d7${count}` : answer);
  const answerRows = pageData.systems.flatMap((name, system) =>
    [createElement("dt", "", name), renderAnswer(question, system)]);
  return createElement("div", "question",
    createElement("p", "question-text", text),
    createElement("p", "muted", [...types, `id ${id}`].filter(Boolean).join(" \u00b7 ")),
    createElement("dl", "",
      createElement("dt", "", "References"), createElement("dd", "", referenceTexts.join(", ")),
      ...answerRows));
}

function renderCard({ imageUrl, names: [name], captions, questions }) {
  const body = createElement("div", "", ...questions.map(renderQuestion));
  // Systems that share a captioner have the same caption, which is shown once.
  for (const caption of new Set(captions.filter(Boolean))) {
    const systems = pageData.systems.filter((_, system) => captions[system] === caption);
    body.append(createElement("p", "muted",
      createElement("b", "", `${systems.join(", ")} saw: `), createElement("span", "caption", caption)));
  }
  const figure = createElement("figure", "",
    createElement("figcaption", "muted", imageUrl ? name : `${name} (not shown)`));
  if (imageUrl) {
    const image = Object.assign(createElement("img"), { src: imageUrl, alt: name });
    const button = Object.assign(createElement("button", "", image), { type: "button", ariaLabel: `Enlarge ${name}` });
    button.addEventListener("click", () => openLightbox(image, questions));
    figure.prepend(button);
  }
  const card = createElement("article", imageUrl ? "card" : "card no-image", figure, body);
  card.tabIndex = -1;
  return card;
}

// Lightbox

function openLightbox(image, questions) {
  const dialog = getById("lightbox");
  dialog.style.setProperty("--ratio", image.naturalWidth / image.naturalHeight || 1);
  getById("lightbox-title").textContent = image.alt;
  const viewport = dialog.querySelector(".viewport");
  viewport.replaceChildren(image.cloneNode());
  dialog.querySelector("p").textContent = questions.map(({ text }) => text).join(" \u00b7 ");
  dialog.showModal();
  dialog.querySelector(".drag-hint").hidden = viewport.scrollWidth <= viewport.clientWidth;
  history.pushState({ isLightboxOpen: true }, "");  // Back then closes it, and keeps the filters.
}

function initLightbox(dialog) {
  dialog.addEventListener("click", ({ target }) => target.matches("dialog, button, img") && dialog.close());
  dialog.addEventListener("close", () => history.state?.isLightboxOpen && history.back());
  addEventListener("popstate", () => dialog.close());
}

// Filters. `types` is [answer type, question type], where null matches any type. `right` and `wrong`
// are system indices as strings, or "" for any system.

// Counts over all scored questions. Returns undefined if the table was omitted to save space.
function countDisagreements(types, right, wrong) {
  const table = pageData.disagreements[(types[0] === null ? 0 : 1) + (types[1] === null ? 0 : 2)];
  if (!table) return undefined;
  const row = table.find((entry) => entry.types.every((type, index) => type === types[index]));
  return row ? row.counts[right][wrong] : 0;
}

function describeMatches(matchCount, galleryQuestionCount, { types, right, wrong, query }) {
  const summary = `${formatCount(matchCount, "question")} here.`;
  // The page embeds only the gallery's texts, so search matches cannot be counted over all questions.
  if (query) {
    const hint = galleryQuestionCount < pageData.questionCount
      ? ", and questions.csv has those that the gallery lacks" : "";
    return matchCount ? summary : `${summary} The search takes whole words${hint}.`;
  }
  const totalCount = right && wrong ? countDisagreements(types, right, wrong) : undefined;
  if (totalCount === undefined) return summary;
  return `${summary} In all the data, ${pageData.systems[right]} is right and `
    + `${pageData.systems[wrong]} wrong on ${formatCount(totalCount, "question")}`
    + `${types.some((type) => type !== null) ? " of this type" : ""}.`;
}

function filterCards({ types, right, wrong, query }) {
  const matchesQuery = compileQuery(query);
  const isMatch = (question, imageNames) =>
    types.every((type, index) => type === null || type === question.types[index])
    && (!right || question.scores[right] >= pageData.minCorrectScore)
    && (!wrong || question.scores[wrong] < pageData.minCorrectScore)
    && (!query || matchesQuery(question.searchIndex ??= buildSearchIndex(question, imageNames)));
  return pageData.cards
    .map((card) => ({ ...card, questions: card.questions.filter((question) => isMatch(question, card.names)) }))
    .filter((card) => card.questions.length);
}

function initGallery(form) {
  const { answerType, questionType, right, wrong, text } = form.elements;
  const allQuestions = pageData.cards.flatMap((card) => card.questions);
  const typeGetters = [answerType, questionType].map((select, index) => {
    const names = [...new Set(allQuestions.map((question) => question.types[index]))].sort();
    addOptions(select, names);
    return () => names[select.value] ?? null;
  });
  [right, wrong].forEach((select) => addOptions(select, pageData.systems));

  let pendingCards = [];
  function renderNextPage() {
    const cards = pendingCards.splice(0, CARDS_PER_PAGE).map(renderCard);
    getById("cards").append(...cards);
    getById("more").hidden = !pendingCards.length;
    getById("more").textContent = `Show more (${formatCount(pendingCards.length, "photo")} left)`;
    return cards;
  }
  // The button moves below the new cards or disappears, so the focus goes to the first new card.
  getById("more").addEventListener("click", () => renderNextPage()[0].focus());
  getById("clear").addEventListener("click", () => {
    form.reset();
    form.dispatchEvent(new Event("input"));
  });
  bindForm(form, () => {
    const types = typeGetters.map((getType) => getType());
    const filters = { types, right: right.value, wrong: wrong.value, query: text.value.trim() };
    pendingCards = filterCards(filters);
    const matchCount = pendingCards.reduce((sum, card) => sum + card.questions.length, 0);
    getById("match-count").textContent = describeMatches(matchCount, allQuestions.length, filters);
    getById("cards").replaceChildren();
    renderNextPage();
  });
  initLightbox(getById("lightbox"));
}
