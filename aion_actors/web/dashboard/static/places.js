// Going back to where the reader was. The browser would try before the page has its data.

const places = new Map();
let entry = null;
let wanted = null;

history.scrollRestoration = "manual";

/** Notes the scroll position and the focused link, for this entry of the browser's history. */
export function leavePlace() {
  const link = document.activeElement?.closest("main a[href]")?.getAttribute("href");
  places.set(entry, wanted ?? { top: scrollY, link });
}

export function enterPlace() {
  entry = history.state?.entry ?? Math.random();
  history.replaceState({ entry }, "");
  wanted = places.get(entry);
}

/** The page may still be too short, so this is called again until it succeeds. */
export function restorePlace() {
  if (!wanted) return;
  const links = [...document.querySelectorAll("main a[href]")];
  links.find((each) => each.getAttribute("href") === wanted.link)?.focus({ preventScroll: true });
  scrollTo(0, wanted.top);
  if (Math.abs(scrollY - wanted.top) < 1) wanted = null;
}

for (const gesture of ["wheel", "pointerdown", "keydown"])
  addEventListener(gesture, () => (wanted = null), { passive: true });
