# Presets for cloud platforms, merged over those of presets.yaml, whose keys they share. Also:
#   cloud_auth            The `auth` method that is used when the preset's `key_env` is not set.
#   cloud_auth_variables  Use `cloud_auth` only if one of these environment variables is set.
#   auth_scope            The OAuth scope of a token, or the service name of a SigV4 signature.
#   secret_variables      Hidden from `api: command` programs while `cloud_auth` is in use.
#   variables             For `region` and `project`, the environment variables that default them.
#   url_template          The default `url`. `regional_hosts` overrides its `{host}` by region.
#   model_prefix          Removed from a model's name to look up its price.
#   path_prefix           Inserted between `url` and an API's path.
#   paths, stream_paths   Replacements for an API's paths. `{model}` moves the model out of the body.
#   body_fields           Added to every request body.
#   extends               The preset that supplies `api`, `logprobs`, `target` and `rules`.
#   variants              The first entry whose regexes `model_pattern` and `url_pattern` both match
#                         overrides the other keys.
bedrock:
  key_env: AWS_BEARER_TOKEN_BEDROCK
  cloud_auth: aws
  secret_variables: [AWS_SECRET_ACCESS_KEY, AWS_SESSION_TOKEN, AWS_CONTAINER_AUTHORIZATION_TOKEN]
  auth_scope: bedrock-mantle
  prices: aws
  privacy_fields: [store]
  variables: {region: [AWS_REGION, AWS_DEFAULT_REGION]}
  url_template: https://bedrock-mantle.{region}.api.aws/openai/v1
  extends: openai
  variants:
    - model_pattern: 'claude|anthropic\.'
      url_template: https://bedrock-mantle.{region}.api.aws/anthropic/v1
      extends: anthropic
vertex:
  cloud_auth: google
  secret_variables: [GOOGLE_APPLICATION_CREDENTIALS]
  auth_scope: https://www.googleapis.com/auth/cloud-platform
  prices: google
  model_prefix: google/
  variables:
    region: [GOOGLE_CLOUD_LOCATION, CLOUD_ML_REGION]
    project: [GOOGLE_CLOUD_PROJECT, ANTHROPIC_VERTEX_PROJECT_ID]
  url_template: https://{host}/v1/projects/{project}/locations/{region}
  regional_hosts:
    default: "{region}-aiplatform.googleapis.com"
    global: aiplatform.googleapis.com
    us: aiplatform.us.rep.googleapis.com
    eu: aiplatform.eu.rep.googleapis.com
  extends: gemini
  variants:
    - model_pattern: claude
      extends: anthropic
      body_fields: {anthropic_version: vertex-2023-10-16}
      paths:
        /messages: /publishers/anthropic/models/{model}:rawPredict
        /messages/count_tokens: /publishers/anthropic/models/count-tokens:rawPredict
      stream_paths:
        /messages: /publishers/anthropic/models/{model}:streamRawPredict
    - {url_pattern: '/(endpoints/[^/]+|publishers/openai/v1)/?$'}
    - {model_pattern: ^gpt-, path_prefix: /publishers/openai/v1, extends: openai}
    - {path_prefix: /endpoints/openapi}
azure:
  cloud_auth: entra
  secret_variables: [AZURE_CLIENT_SECRET, AZURE_CLIENT_CERTIFICATE_PASSWORD, IDENTITY_HEADER]
  cloud_auth_variables: [AZURE_CLIENT_ID, AZURE_TOKEN_CREDENTIALS, IDENTITY_ENDPOINT]
  auth_scope: https://cognitiveservices.azure.com/.default
  variants:
    - &azure_claude
      url_pattern: /anthropic/v1/?$
      extends: anthropic
      key_header: x-api-key
      auth_scope: https://ai.azure.com/.default
    - {<<: *azure_claude, url_pattern: '/anthropic/?$', path_prefix: /v1}
