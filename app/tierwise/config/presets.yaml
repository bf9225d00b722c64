# The defaults that `provider:` sets. `prices` is the provider's id in genai-prices; self-hosted
# servers have none. `privacy_fields` lists those of dialects.privacy.PRIVACY_FIELDS that the API
# accepts; background calls omit the rest. `target` holds fields of core.target.UpstreamTarget.
# The other keys are those of a model in the configuration.
#
# Each entry of `rules` applies, in order, to the models whose name contains its regex `pattern`:
#   apis          The APIs that the model may be called through, unless the user sets `api`. Each
#                 call uses the client's own API if it is listed, then the first that accepts it.
#   target        Overrides of the preset's `target`.
#   restrictions  The parameters that the model rejects, checked in order:
#     field       A Chat Completions field, or `field.key` in the upstream's API.
#     api         Only on this API.
#     values      Only these values. `allowed`: any but these. `minimum`, `maximum`: any outside
#                 that bound. `max_items`: any longer array.
#     unless      Not when each of these parameters has one of the listed values.
#     action      `drop` removes the parameter. `skip` is for one that affects the output: the
#                 call uses another API, or else a cheap tier is skipped. `reject` is as `skip`,
#                 and the last tier is not sent the parameter either: the client gets a 400.
#     substitute  Parameters that are set in its place, where absent. With `skip`, only when no
#                 API accepts a call that has no next tier.
openai:
  url: https://api.openai.com/v1
  key_env: OPENAI_API_KEY
  prices: openai
  privacy_fields: [store, prompt_cache_retention, storage_routing]
  target: {token_limit_field: max_completion_tokens, logprob_fields: {}}
  rules: &openai_rules
    - pattern: ""
      target: {chat_rules: {tool_id_pattern: '.{1,40}'}}
      restrictions:
        - {field: top_k, action: drop}
        - {field: stop, api: chat, max_items: 4, action: reject}
        - field: max_output_tokens
          api: responses
          minimum: 16
          action: skip
          substitute: {max_output_tokens: 16}
    - pattern: 'gpt-[6-9][.\d]*-astra' # reasoning cannot be disabled
      restrictions:
        - {field: reasoning_effort, values: [none], action: drop, substitute: {reasoning_effort: low}}
        - {field: logprobs, action: skip}
    - pattern: 'gpt-6-luna|gpt-[6-9][.\d]*-astra'
      restrictions:
        - {field: stop, action: skip}
    - pattern: 'gpt-(5\.[6-9]|[6-9])' # these reason when the request sets no effort
      apis: [responses, chat]
      target: {logprob_check_params: {reasoning_effort: none}}
      restrictions:
        - {field: reasoning_effort, values: [minimal], action: drop, substitute: {reasoning_effort: low}}
        - {field: reasoning_effort, api: chat, values: [null], action: drop}
        - {field: reasoning_effort, api: chat, values: [max], action: skip}
        - {field: tools, api: chat, unless: &no_reasoning {reasoning_effort: [none]}, action: skip}
        - {field: logprobs, unless: *no_reasoning, action: skip}
        - {field: temperature, unless: *no_reasoning, action: drop}
        - {field: top_p, unless: *no_reasoning, action: drop}
        - {field: "n", values: [1], action: drop}
        - {field: "n", action: skip}
azure: # needs `url: https://RESOURCE.openai.azure.com/openai/v1`
  key_env: AZURE_OPENAI_API_KEY
  key_header: api-key
  prices: azure
  privacy_fields: [store, prompt_cache_retention]
  target: {token_limit_field: max_completion_tokens, logprob_fields: {}}
  rules: *openai_rules
anthropic:
  url: https://api.anthropic.com/v1
  api: messages
  key_env: ANTHROPIC_API_KEY
  prices: anthropic
  privacy_fields: [inference_geo]
  logprobs: false
  rules:
    - pattern: ""
      target: {reads_billing_header: true}
    - pattern: 'claude-[a-z]+-[5-9]'
      target: {inline_system_messages: true}
      restrictions:
        - {field: temperature, allowed: [1], action: drop}
        - {field: top_p, action: drop}
    - pattern: 'claude-[a-z]+-(5-[5-9]|[6-9])'
      restrictions:
        - field: thinking.type
          values: [disabled]
          action: drop
          substitute: {thinking.type: adaptive, output_config.effort: low}
        - {field: tool_choice.type, api: messages, values: [any], action: skip}
        - {field: tool_choice, api: chat, values: [required], action: skip}
gemini:
  url: https://generativelanguage.googleapis.com/v1beta/openai
  key_env: GEMINI_API_KEY
  prices: google
  logprobs: false
  rules:
    - pattern: ""
      target:
        chat_rules: &gemini_chat_rules
          dropped_fields:
            [store, metadata, user, safety_identifier, seed, prediction, verbosity,
             prompt_cache_key, prompt_cache_options, prompt_cache_retention]
          known_fields:
            [model, messages, stream, stream_options, max_tokens, max_completion_tokens, "n", stop,
             temperature, top_p, presence_penalty, tools, tool_choice, parallel_tool_calls,
             response_format, reasoning_effort, modalities, audio, service_tier, extra_body]
          message_fields: [role, content, name, tool_calls, tool_call_id, extra_content]
          tool_call_fields: [extra_content]
          developer_role: false
      restrictions:
        - {field: top_k, action: drop}
        - {field: stop, max_items: 5, action: reject}
        - {field: service_tier, allowed: [flex, priority], action: drop}
        - &highest_effort
          {field: reasoning_effort, values: [xhigh, max], action: drop, substitute: {reasoning_effort: high}}
    - pattern: 'gemini-(?![12]\b)' # 3 and later
      target:
        chat_rules:
          <<: *gemini_chat_rules
          unsigned_call_fields:
            extra_content: {google: {thought_signature: skip_thought_signature_validator}}
openrouter:
  url: https://openrouter.ai/api/v1
  key_env: OPENROUTER_API_KEY
  prices: openrouter
  privacy_fields: [store, provider]
  target: {logprob_fields: {provider: {require_parameters: true}}}
groq:
  url: https://api.groq.com/openai/v1
  key_env: GROQ_API_KEY
  prices: groq
  logprobs: false
  target:
    chat_rules:
      dropped_fields:
        [store, metadata, safety_identifier, prediction, verbosity,
         prompt_cache_key, prompt_cache_options, prompt_cache_retention]
      known_fields:
        [model, messages, stream, stream_options, max_tokens, max_completion_tokens, "n", stop,
         temperature, top_p, seed, frequency_penalty, presence_penalty, tools, tool_choice,
         parallel_tool_calls, functions, function_call, disable_tool_validation, response_format,
         reasoning_effort, reasoning_format, include_reasoning, service_tier, user, documents,
         citation_options, compound_custom, search_settings, include_domains, exclude_domains]
      message_fields: [role, content, name, tool_calls, tool_call_id, function_call, reasoning]
      developer_role: false
  rules:
    - pattern: ""
      restrictions:
        - {field: top_k, action: drop}
        - {field: "n", maximum: 1, action: skip}
        - {field: stop, max_items: 4, action: reject}
        - {field: service_tier, allowed: [auto, on_demand, flex, performance], action: drop}
        - &lowest_effort
          {field: reasoning_effort, values: [minimal], action: drop, substitute: {reasoning_effort: low}}
        - *highest_effort
together:
  url: https://api.together.xyz/v1
  key_env: TOGETHER_API_KEY
  prices: together
  target: {token_limit_field: max_tokens, logprob_fields: {}, chat_rules: {developer_role: false}}
  rules:
    - pattern: ""
      restrictions: # `logprobs` is the number of alternatives for each token
        - {field: logprobs, values: [false], action: drop}
        - {field: logprobs, values: [true], action: drop, substitute: {logprobs: 1}}
        - {field: top_logprobs, action: skip}
        - *lowest_effort
        - *highest_effort
fireworks:
  url: https://api.fireworks.ai/inference/v1
  key_env: FIREWORKS_API_KEY
  prices: fireworks
  target:
    token_limit_field: max_tokens
    logprob_fields: {}
    chat_rules:
      dropped_fields: [store, safety_identifier, verbosity, prompt_cache_options, prompt_cache_retention]
      message_fields: [role, content, tool_calls, tool_call_id, reasoning_content]
      reasoning_field: reasoning_content
      developer_role: false
deepseek:
  url: https://api.deepseek.com/v1
  key_env: DEEPSEEK_API_KEY
  prices: deepseek
  target:
    token_limit_field: max_tokens
    logprob_fields: {}
    chat_rules: {developer_role: false, reasoning_field: reasoning_content, reasoning_placeholder: " "}
mistral:
  url: https://api.mistral.ai/v1
  key_env: MISTRAL_API_KEY
  prices: mistral
  logprobs: false
  target:
    token_limit_field: max_tokens
    stream_usage_option: false
    chat_rules:
      dropped_fields:
        [store, user, safety_identifier, verbosity, prompt_cache_options, prompt_cache_retention]
      renamed_fields: {seed: random_seed}
      known_fields:
        [model, messages, stream, max_tokens, min_tokens, "n", stop, temperature, top_p, top_k,
         random_seed, frequency_penalty, presence_penalty, repetition_penalty, logprobs,
         top_logprobs, prompt_logprobs, top_prompt_logprobs, tools, tool_choice,
         parallel_tool_calls, response_format, reasoning_effort, prompt_mode, prediction, metadata,
         guardrails, watermarking, safe_prompt, prompt_cache_key, service_tier]
      message_fields: [role, content, tool_calls, tool_call_id, prefix]
      single_system_message: true
      tool_id_pattern: '[a-zA-Z0-9]{9}'
      tool_result_acknowledgement: Done.
  rules:
    - pattern: ""
      restrictions:
        - {field: temperature, maximum: 1.5, action: drop, substitute: {temperature: 1.5}}
        - {field: service_tier, values: [default], action: drop, substitute: {service_tier: standard_only}}
        - {field: service_tier, allowed: [auto, priority, fast, standard_only], action: drop}
vllm:
  url: http://localhost:8000/v1
  privacy_fields: [cache_salt]
  # The name of a served model does not identify its chat template, and Qwen's are the strictest.
  target: {logprob_fields: {}, chat_rules: &template_rules {single_system_message: true}}
sglang:
  url: http://localhost:30000/v1
  target:
    chat_rules: *template_rules
    reasoning_end_markers: ["</think>", "◁/think▷", "[/THINK]", "<|channel|>final<|message|>"]
llama.cpp: # needs `url`: its own default port is the proxy's
  target: {token_limit_field: max_tokens, chat_rules: *template_rules}
ollama:
  url: http://localhost:11434/v1
  target:
    token_limit_field: max_tokens
    context_tokens: 4096
    chat_rules: {developer_role: false, reasoning_field: reasoning}
  rules:
    - pattern: ""
      restrictions: # it ignores these
        - {field: tool_choice, values: [auto], action: drop}
        - {field: tool_choice, action: skip}
        - {field: logit_bias, action: skip}
        - {field: "n", maximum: 1, action: skip}
        - *lowest_effort
        - *highest_effort
