// The API client. The admin key is kept in session storage and sent only in a header.

const STORAGE_KEY = "tierwise.key";

export const adminKey = {
  get: () => sessionStorage.getItem(STORAGE_KEY),
  set: (value) => sessionStorage.setItem(STORAGE_KEY, value),
  clear: () => sessionStorage.removeItem(STORAGE_KEY),
};

export class ApiError extends Error {
  constructor(status, message) {
    super(message);
    this.status = status;
  }
}

/** Sends a GET, or a POST if `body` is given. Throws `ApiError` on failure. */
export async function callApi(path, query = {}, body = undefined) {
  const headers = adminKey.get()
    ? { authorization: `Bearer ${encodeHeaderValue(adminKey.get())}` }
    : {};
  const method = body === undefined ? "GET" : "POST";
  const options = { method, headers, body, signal: AbortSignal.timeout(30_000) };
  const response = await fetch(`ui/data/${path}?${encodeQuery(query)}`, options).catch(() => {
    throw new ApiError(0, "The proxy cannot be reached.");
  });
  if (response.ok) return response;
  const errorBody = await response.json().catch(() => null);
  throw new ApiError(
    response.status,
    errorBody?.error?.message ?? `The proxy returned HTTP status ${response.status}.`,
  );
}

export const fetchJson = async (...request) => (await callApi(...request)).json();

export const encodeQuery = (query) =>
  new URLSearchParams(Object.entries(query).filter(([, value]) => value));

// Header values are byte strings, and the proxy compares them with the key's UTF-8 encoding.
const encodeHeaderValue = (text) => String.fromCharCode(...new TextEncoder().encode(text));
