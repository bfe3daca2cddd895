// Building elements, and changing the page to match them. Strings only ever become text nodes.

const HANDLERS = ["onclick", "ontoggle", "onsubmit", "onchange"];
const DRAWN = ["svg", "g", "path", "title"];
// Controls, and the marks that reorder the text around them.
const UNSEEN = /[\0-\x08\x0b-\x1f\x7f-\x9f\u061c\u200b\u200e\u200f\u2028-\u202e\u2066-\u2069]/g;

export function printable(text) {
  return text.replace(UNSEEN, (each) => `\\u${each.charCodeAt(0).toString(16).padStart(4, "0")}`);
}

/** `h("a.one.two", {href}, "text")`. A `key` ties an element to its data from update to update. */
export function h(selector, ...children) {
  const [tag, ...classes] = selector.split(".");
  const element = DRAWN.includes(tag)
    ? document.createElementNS("http://www.w3.org/2000/svg", tag)
    : document.createElement(tag);
  if (classes.length) element.classList.add(...classes);
  const properties = children[0]?.constructor === Object ? children.shift() : {};
  for (const [name, value] of Object.entries(properties)) {
    if (value == null || value === false) continue;
    if (name === "key" || HANDLERS.includes(name)) element[name] = value;
    // The content policy forbids the attribute, and allows the property.
    else if (name === "style") element.style.cssText = value;
    else element.setAttribute(name, value === true ? "" : value);
  }
  element.append(...nodes(children));
  return element;
}

function nodes(children) {
  return children
    .flat(Infinity)
    .filter((each) => each != null && each !== false && each !== "")
    .map((each) => (each instanceof Node ? each : new Text(printable(String(each)))));
}

/** Touches only what differs, so focus, selection, scrolling and open payloads stay as they are. */
export function patch(parent, ...children) {
  const wanted = byIdentity(nodes(children));
  const present = byIdentity([...parent.childNodes]);
  for (const [identity, node] of present) if (!wanted.has(identity)) node.remove();
  let next = parent.firstChild;
  for (const [identity, model] of wanted) {
    const node = present.get(identity) ?? model;
    if (node !== model) update(node, model);
    if (node === next) next = next.nextSibling;
    else parent.insertBefore(node, next);
  }
}

function byIdentity(list) {
  const seen = new Map();
  return new Map(
    list.map((node) => {
      const kind = `${node.nodeName} ${node.key ?? node.classList?.[0] ?? ""}`;
      seen.set(kind, (seen.get(kind) ?? 0) + 1);
      return [`${seen.get(kind)} ${kind}`, node];
    }),
  );
}

function update(node, model) {
  if (node instanceof Text) {
    if (node.data !== model.data) node.data = model.data;
    return;
  }
  for (const name of new Set([...node.getAttributeNames(), ...model.getAttributeNames()])) {
    const value = model.getAttribute(name);
    // Whether a disclosure is open is up to the reader.
    if (name === "open" || value === node.getAttribute(name)) continue;
    if (name === "style") node.style.cssText = model.style.cssText;
    else if (value === null) node.removeAttribute(name);
    else node.setAttribute(name, value);
  }
  for (const name of HANDLERS) node[name] = model[name];
  patch(node, [...model.childNodes]);
}

export function hasSelection(element) {
  const selection = getSelection();
  return !selection.isCollapsed && element.contains(selection.anchorNode);
}

/** If the control that has the focus is removed, one near it gets the focus. */
function keepingFocus(change) {
  const line = [];
  for (let each = document.activeElement; each; each = each.parentElement) line.push(each);
  change();
  if (line[0]?.isConnected) return;
  const controls = line
    .filter((each) => each.isConnected)
    .flatMap((each) => [...each.querySelectorAll("a[href], button, summary")]);
  controls.find((each) => each.getClientRects().length)?.focus({ preventScroll: true });
}

/** What is selected or has the focus stays where it is on the screen, whatever grows above it. */
export function holdingPlace(change) {
  const attended = () => {
    const selection = getSelection();
    return selection.isCollapsed ? document.activeElement : selection.anchorNode.parentElement;
  };
  const element = attended();
  const before = element?.closest("main *")?.getBoundingClientRect();
  keepingFocus(change);
  if (!scrollY || !before || before.bottom < 0 || before.top > innerHeight) return;
  if (element === attended()) scrollBy(0, element.getBoundingClientRect().top - before.top);
}
