// The view, route and view options are stored in the URL fragment, so every page is linkable.

import { encodeQuery } from "./api.js";

export const getPageParams = () => Object.fromEntries(new URLSearchParams(location.hash.slice(1)));

/** The selected period, `seconds`, carries over to every link that does not set it. */
export const buildHref = (pageParams) =>
  `#${encodeQuery({ seconds: getPageParams().seconds, ...pageParams })}`;

export function navigateTo(pageParams) {
  if (buildHref(pageParams) === location.hash) dispatchEvent(new Event("hashchange"));
  else location.hash = buildHref(pageParams);
}
