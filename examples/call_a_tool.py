"""Lets the model call a Python function, and then answer from what the function returned."""

import json

import orbitquant

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
WEATHER_TOOL = {
    "type": "function",
    "function": {
        "name": "get_weather",
        "description": "Gives the weather in a city.",
        "parameters": {
            "type": "object",
            "properties": {"city": {"enum": ["Cairo", "Oslo", "Paris"]}},
            "required": ["city"],
        },
    },
}


def get_weather(city: str) -> str:
    weather = {"Cairo": "sunny", "Oslo": "snowing", "Paris": "raining"}
    return f"It is {weather[city]} in {city}."


messages = [{"role": "user", "content": "What is the weather in Oslo?"}]
settings = {"temperature": 0, "max_new_tokens": 100}

with orbitquant.load(MODEL) as model:
    # This tiny model cannot decide when to call, so it must call now, and gets no tools for its answer. A larger one
    # takes `tools` in every turn and no `tool_choice`: repeat until a result has no calls.
    result = model.generate(
        messages, tools=[WEATHER_TOOL], tool_choice="required", parallel_tool_calls=False, **settings
    )
    messages.append({"role": "assistant", "content": result.text, "tool_calls": result.tool_calls})

    for call in result.tool_calls:
        arguments = json.loads(call["function"]["arguments"])
        report = get_weather(**arguments)
        print(f"Called get_weather with {arguments}: {report}")
        messages.append({"role": "tool", "tool_call_id": call["id"], "content": report})

    # So tiny a model may only repeat its call, unless its answer is begun for it.
    opening = "The report says that it is"
    messages.append({"role": "assistant", "content": opening})
    answer = model.generate(messages, continue_final_message=True, **settings)
    print(f"Answer: {opening}{answer.text}")
