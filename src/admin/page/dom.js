// DOM helpers that insert data as text only. The server's Content-Security-Policy forbids creating markup from strings.

import { formatAge } from "./format.js";

/**
 * @param {ParentNode} parent
 * @param {string} selector
 * @returns {HTMLElement}
 */
export function findElement(parent, selector) {
  const element = parent.querySelector(selector);
  if (!element) throw new Error(`no element matches the selector ${selector}`);
  return /** @type {HTMLElement} */ (element);
}

/** @param {string} id */
export function cloneTemplate(id) {
  const template = /** @type {HTMLTemplateElement} */ (findElement(document, `template#${id}`));
  return document.importNode(findElement(template.content, "*"), true);
}

/**
 * @param {string} tag
 * @param {string} className
 * @param {...(Node | string)} children
 */
export function createElement(tag, className, ...children) {
  const element = document.createElement(tag);
  element.className = className;
  element.append(...children);
  return element;
}

/**
 * Skips the update if `text` is unchanged, so that a text selection survives a refresh.
 * @param {ParentNode} parent
 * @param {string} selector
 * @param {string} text
 */
export function setText(parent, selector, text) {
  const element = findElement(parent, selector);
  if (element.textContent !== text) element.textContent = text;
  return element;
}

/** @type {WeakMap<Element, string>} */
const renderedDataByParent = new WeakMap();

/**
 * Replaces the children of `parent` only if `data` has changed since the last call.
 * @template T
 * @param {Element} parent
 * @param {T[]} data
 * @param {(item: T) => Node} renderItem
 */
export function renderList(parent, data, renderItem) {
  const key = JSON.stringify(data);
  if (renderedDataByParent.get(parent) === key) return;
  renderedDataByParent.set(parent, key);
  parent.replaceChildren(...data.map(renderItem));
}

/** The agent's time in its last response. */
let agentTime = Date.now();

/**
 * Creates a relative time such as "3 min ago", which `updateClock` keeps current.
 * @param {string} time
 */
export function createTimeElement(time) {
  const element = createElement("time", "", formatAge(time, agentTime));
  element.setAttribute("datetime", time);
  element.title = new Date(time).toLocaleString();
  return element;
}

/** @param {string} time */
export function updateClock(time) {
  agentTime = Date.parse(time);
  for (const element of document.querySelectorAll("time")) {
    const text = formatAge(element.dateTime, agentTime);
    if (element.textContent !== text) element.textContent = text;
  }
}
