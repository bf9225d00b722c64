"""Discovers a route's prompt templates and assigns each request to a workload.

On the request path, a proxy calls only `Matcher.assign_request`. After the response, it calls
`Matcher.compute_fingerprint` for some requests of the workloads for which `Matcher.needs_samples`
holds, and `discover_templates` finds templates in those fingerprints. `autopilot` schedules both.
"""
