"""The admin key and the markup-injection strings of the dashboard's tests."""

import json

ADMIN_KEY = "admin-key"
MARKUP = '</pre><img src=x onerror="document.title=1"><script>document.title=2</script> &amp; **b**'
INJECTION_PROMPT = f"Describe {MARKUP}"
REASON = f"They differ: {MARKUP}"
VERDICT = json.dumps({"reason": REASON, "verdict": "disagree"})
