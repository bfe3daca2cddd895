// The part of the address after the #, which holds the page and all that it is filtered by.

export function queryString(parameters) {
  const query = new URLSearchParams();
  for (const [name, values] of Object.entries(parameters)) {
    for (const value of [values].flat())
      if (value != null && value !== "") query.append(name, value);
  }
  const text = String(query);
  return text && `?${text}`;
}

export const href = (page, parameters = {}) => `#/${page}${queryString(parameters)}`;

export function current() {
  const [, page, query] = /^#?\/?([^?]*)(.*)$/s.exec(location.hash);
  return { page: page || "runs", query: new URLSearchParams(query) };
}

export const parameter = (name) => current().query.get(name);

/** The present address with some parameters changed. Null removes one. */
export function changed(parameters) {
  const { page, query } = current();
  const kept = Object.fromEntries([...query.keys()].map((name) => [name, query.getAll(name)]));
  return href(page, { ...kept, ...parameters });
}

export function go(parameters) {
  location.hash = changed(parameters);
}
