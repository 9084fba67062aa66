import pytest

from nblaunch.spec.secrets import MASK, Masker, fingerprint, mask_words


@pytest.mark.parametrize(
    "words",
    [
        "--hub_token {}",
        "--use_wandb {}",
        "--api-key={}",
        "wandb.api_key={}",
        "AWS_SECRET_ACCESS_KEY={}",
        "--db postgres://{}@db.example/runs",
    ],
)
def test_a_secret_is_masked_on_a_command_line_and_in_a_trace_of_it(words):
    line, masked = (f"t.py {words.format(value)} --lr 1" for value in ("me:pw", MASK))
    assert mask_words(line.split()) == masked.split()
    assert Masker()(f"+ torchrun {line}") == f"+ torchrun {masked}"


@pytest.mark.parametrize(
    "words",
    [
        "--tokens 100B --max_new_tokens 5 --tokenizer gpt2 --pad_token <pad>",
        "--input_key question --use_wandb True --use_auth_token --bf16",
        "TOKENIZERS_PARALLELISM=false TRAIN_TOKENS=100 --ms_per_token 3",
    ],
)
def test_what_only_looks_like_one_is_kept(words):
    assert mask_words(words.split()) == words.split()
    assert Masker()(words) == words


def test_a_known_value_is_masked_wherever_it_stands():
    text = "logged in with abcdef123, 'abcdef123'"
    expected = f"logged in with {MASK}, '{MASK}'"
    assert Masker(values=["abcdef123"])(text) == expected
    assert Masker(fingerprints=[fingerprint("abcdef123")])(text) == expected


@pytest.mark.parametrize(
    "text",
    [
        "api_key = '{}'",
        'password: str = "{}"',
        'os.environ["HF_TOKEN"] = "{}"',
        "client(apiKey='{}')",
        "PGPASSWORD={} psql",
        "MYSQL_PWD={}",
        "curl -H 'Authorization: Bearer {}'",
        "{{'Authorization': 'Bearer {}'}}",
        "Authorization: Basic {}",
        "x-api-key: {}",
        "  hub_token: {}",
        '--extra \'{{"wandb":{{"api_key":"{}"}}}}\'',
        '"{{\\"password\\":\\"{}\\"}}"',
    ],
)
def test_a_secret_is_masked_in_code_headers_and_json(text):
    assert Masker()(text.format("s3cretvalue")) == text.format(MASK)


@pytest.mark.parametrize(
    "text",
    [
        "token = 'hello'",
        "api_key = args.key",
        "api_key = read_key(path)",
        "def login(api_key: str, password: Optional[str])",
        "loss per token: 3.214567",
        "next token: banana",
        "the bearer of news",
        "forward_pass = 'second1'",
        "OLDPWD=/home/somebody",
    ],
)
def test_code_and_prose_about_secrets_are_kept(text):
    assert Masker()(text) == text
