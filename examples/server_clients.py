"""Call a running `mlx-dgemma serve` with OpenAI's and Anthropic's own clients.

pip install openai anthropic
python examples/server_clients.py [URL]
"""

import sys

import anthropic
import openai

MESSAGES = [{"role": "user", "content": "Why is the sky blue? Answer in one sentence."}]


def main(url: str = "http://127.0.0.1:8080") -> None:
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="unused")
    print(client.chat.completions.create(model="any", messages=MESSAGES, max_tokens=40).choices[0].message.content)
    print(client.responses.create(model="any", input=MESSAGES, max_output_tokens=40).output_text)

    client = anthropic.Anthropic(base_url=url, api_key="unused")
    message = client.messages.create(model="any", messages=MESSAGES, max_tokens=40)
    print("".join(block.text for block in message.content if block.type == "text"))


if __name__ == "__main__":
    main(*sys.argv[1:])
