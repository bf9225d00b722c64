# For /openapi.json: the usual fields of each client API, by its path under /v1.
/chat/completions:
  type: object
  required: [model, messages]
  properties:
    model: &model {type: string, description: A route or a model., examples: [auto]}
    stream: &flag {type: boolean}
    tierwise: &tierwise
      type: object
      description: Read by the proxy, and never forwarded.
      additionalProperties: false
      properties: {tests: &text {type: string}, group: *text}
    messages:
      type: array
      minItems: 1
      items:
        type: object
        required: [role, content]
        properties:
          role: {enum: [user, system, developer, assistant, tool]}
          content:
            type: [string, array, "null"]
            items:
              type: object
              required: [type]
              properties:
                type: {enum: [text, image_url, file, input_audio, refusal]}
                text: *text
                image_url: {type: object, required: [url], properties: {url: *text}}
          tool_call_id: *text
          tool_calls:
            type: array
            items:
              type: object
              properties:
                id: *text
                function: {type: object, properties: {name: *text, arguments: *text}}
    max_completion_tokens: &limit {type: integer, minimum: 1}
    max_tokens: *limit
    n: {type: integer, minimum: 1, maximum: 128}
    logprobs: *flag
    stream_options: {type: object, properties: {include_usage: *flag}}
    tools:
      type: array
      items:
        type: object
        required: [type]
        properties:
          type: {enum: [function, custom]}
          function:
            type: object
            required: [name]
            properties: {name: *text, description: *text, parameters: &object {type: object}}
    tool_choice: &choice {type: [string, object], examples: [auto]}
    response_format:
      type: object
      required: [type]
      properties:
        type: &format {enum: [text, json_object, json_schema]}
        json_schema: {type: object, properties: {name: *text, schema: *object}}

/responses:
  type: object
  required: [model, input]
  properties:
    model: *model
    stream: *flag
    tierwise: *tierwise
    instructions: *text
    input:
      type: [string, array]
      minItems: 1
      items:
        type: object
        properties:
          type: {type: string, examples: [message, function_call, function_call_output, reasoning]}
          role: {enum: [user, system, developer, assistant]}
          content:
            type: [string, array]
            items:
              type: object
              required: [type]
              properties:
                type: {enum: [input_text, input_image, input_file, output_text, refusal]}
                text: *text
                image_url: *text
          call_id: *text
          name: *text
          arguments: *text
          output: {type: [string, array]}
    max_output_tokens: *limit
    previous_response_id: *text
    store: *flag
    include: {type: array, items: *text}
    tools:
      type: array
      items:
        type: object
        required: [type]
        properties:
          type: {type: string, examples: [function, custom]}
          name: *text
          parameters: *object
    tool_choice: *choice
    text:
      type: object
      properties:
        format: {type: object, properties: {type: *format, name: *text, schema: *object}}

/messages:
  type: object
  required: [model, messages, max_tokens]
  properties: &messages
    model: *model
    stream: *flag
    tierwise: *tierwise
    system: &content
      type: [string, array]
      items:
        type: object
        required: [type]
        properties:
          type: {type: string, examples: [text, image, tool_use, tool_result, thinking]}
          text: *text
          id: *text
          name: *text
          input: *object
          tool_use_id: *text
    messages:
      type: array
      minItems: 1
      items:
        type: object
        required: [role, content]
        properties: {role: {enum: [user, assistant, system]}, content: *content}
    max_tokens: *limit
    stop_sequences: {type: array, items: *text}
    tools:
      type: array
      items: {type: object, properties: {name: *text, input_schema: *object}}
    tool_choice:
      type: object
      required: [type]
      properties: {type: {enum: [auto, any, none, tool]}, name: *text}
    thinking:
      type: object
      required: [type]
      properties: {type: {enum: [enabled, adaptive, disabled]}, budget_tokens: *limit}

/messages/count_tokens:
  type: object
  required: [model, messages]
  properties: *messages

/embeddings:
  type: object
  required: [model, input]
  properties:
    model: {type: string, description: "A model, not a route."}
    input: {type: [string, array]}
