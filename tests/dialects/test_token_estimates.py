import json

import pytest

from tierwise.core.request import Request
from tierwise.core.tokens import estimate_json_tokens, estimate_tokens

# Each text with its token count under the o200k_base tokenizer.
SAMPLES = [
    (
        "Please cancel my order and refund the payment to my card, "
        "because the parcel has not arrived.",
        19,
    ),
    ("请取消我的订单并把款项退回到我的银行卡，因为包裹还没有送到。", 22),
    ("荷物がまだ届いていないので、注文をキャンセルしてカードに返金してください。", 21),
    ("택배가 아직 도착하지 않았으니 주문을 취소하고 카드로 환불해 주세요.", 22),
    ("Пожалуйста, отмените мой заказ и верните деньги на карту, потому что посылка не пришла.", 24),
    ("يرجى إلغاء طلبي وإعادة المبلغ إلى بطاقتي لأن الطرد لم يصل بعد.", 22),
    ("कृपया मेरा ऑर्डर रद्द करें और पैसे मेरे कार्ड में लौटा दें, क्योंकि पार्सल नहीं आया है।", 28),
    ("กรุณายกเลิกคำสั่งซื้อและคืนเงินเข้าบัตรของฉัน เพราะพัสดุยังมาไม่ถึง", 28),
    ("እባክዎ ትዕዛዜን ይሰርዙ እና ገንዘቡን ይመልሱ", 53),
    ("🎉🚀😊🔥👍🙏💡🌍", 12),
    ("for (let i = 0; i < rows.length; i++) { total += rows[i].price * 1.19; }", 29),
    ("1043.27, 88.10, 9921.05, 17.64, 305.99, 4410.00", 31),
]


@pytest.mark.parametrize(("text", "token_count"), SAMPLES)
def test_estimate_approximates_tokenizer_count(text, token_count):
    request = Request.from_messages([{"role": "user", "content": text}])
    assert 0.65 < request.estimated_tokens / token_count < 1.35


def test_estimate_samples_entire_text():
    english, chinese = SAMPLES[0][0], SAMPLES[1][0]
    expected = 1000 * estimate_tokens(english) + 3000 * estimate_tokens(chinese)
    assert estimate_tokens(english * 1000 + chinese * 3000) == pytest.approx(expected, rel=0.1)


@pytest.mark.parametrize("text", [text for text, _ in SAMPLES])
def test_estimate_ignores_json_escaping(text):
    escaped, literal = (json.dumps([text], ensure_ascii=flag).encode() for flag in (True, False))
    assert estimate_json_tokens(escaped) == estimate_json_tokens(literal)


def test_empty_text_and_lone_surrogates_are_estimated():
    assert estimate_tokens("") == 0
    assert estimate_tokens("\ud83d") > 0
    assert estimate_json_tokens(rb'"\ud83d"') > 0
