"use strict";
// The page's embedded data, and DOM helpers.

const pageData = JSON.parse(document.getElementById("page-data").textContent);
const getById = (id) => document.getElementById(id);
const formatCount = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

// String children become text nodes, so text from users and models is never parsed as markup.
function createElement(tag, className, ...children) {
  const element = Object.assign(document.createElement(tag), className && { className });
  element.append(...children);
  return element;
}

// Each option's value is its index. Without `defaultIndex`, an "Any" option comes first.
function addOptions(select, labels, defaultIndex) {
  if (defaultIndex === undefined) select.add(new Option("Any", ""));
  labels.forEach((label, index) => {
    const isDefault = index === defaultIndex;
    select.add(new Option(label || "(none)", index, isDefault, isDefault));
  });
}
