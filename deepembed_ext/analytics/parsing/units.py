"""Separates the currency or unit of measure from an amount, as in "USD 12.50" or "12 kg"."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from .numbers import match_regex

# ISO 4217, in uppercase only, because "All 5" and "Top 10" are not amounts.
_CURRENCY_CODES = """
AED AFN ALL AMD ANG AOA ARS AUD AWG AZN BAM BBD BDT BGN BHD BIF BMD BND BOB BRL BSD BTN BWP BYN
BZD CAD CDF CHF CLP CNY COP CRC CUP CVE CZK DJF DKK DOP DZD EGP ERN ETB EUR FJD FKP GBP GEL GHS
GIP GMD GNF GTQ GYD HKD HNL HRK HTG HUF IDR ILS INR IQD IRR ISK JMD JOD JPY KES KGS KHR KMF KPW
KRW KWD KYD KZT LAK LBP LKR LRD LSL LYD MAD MDL MGA MKD MMK MNT MOP MRU MUR MVR MWK MXN MYR MZN
NAD NGN NIO NOK NPR NZD OMR PAB PEN PGK PHP PKR PLN PYG QAR RON RSD RUB RWF SAR SBD SCR SDG SEK
SGD SHP SLE SOS SRD SSP STN SYP SZL THB TJS TMT TND TOP TRY TTD TWD TZS UAH UGX USD UYU UZS VES
VND VUV WST XAF XCD XOF XPF YER ZAR ZMW ZWG BTC RMB
"""
_CURRENCY_WORDS = (
    "usd eur gbp chf cad aud jpy inr kr dkk nok sek zł kč ft lei "
    "\u0440\u0443\u0431 грн rs rp rm s?fr tl tk dhs? s/ ksh euros? 円 元"
)
_CURRENCY = (
    rf"[A-Z]{{0,3}}\p{{Sc}}|{'|'.join(_CURRENCY_CODES.split())}"
    rf"|(?i:{'|'.join(_CURRENCY_WORDS.split())})\.?"
)
# Includes currency symbols. \pL would be exact, but takes milliseconds to compile on each call.
_LETTER = r"A-Za-z$\x{a1}-\x{1fff}\x{20a0}-\x{20cf}\x{2100}-\x{214f}\x{3040}-\x{d7af}"
_MEASURE = rf"[ck]?m[23]|[{_LETTER}][{_LETTER}/.]*"
# Any word may follow a number, but only a currency may precede one: "Store 12" is a label.
_AMOUNT_PATTERN = (
    rf"^(?P<sign>[-+(\x{{2212}}]?)(?:(?P<prefix>{_CURRENCY}|R\b)\pZ*)?"
    r"(?P<number>[-(\x{2212}]?[.,]?\d(?:[\d.,'\x{2019}\pZ]*\d)?\)?)(?:[.,]-)?"
    rf"(?:\pZ*(?P<suffix>{_CURRENCY}|{_MEASURE}))?(?P<end>\)?)$"
)
# "CAD1001", "12A", "3rd", "2 PM" and "5 Jan" are labels.
_CODE_PATTERN = (
    r"^(?:[A-Za-z]+\d+|\d+(?:[A-Z]|[a-f]+|st|nd|rd|th)|[A-Za-z]+ 0\d+"
    r"|\d\d?[ -]?(?i:[ap]\.?m\.?|(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*))$"
)


def split_units(text: pa.Array) -> tuple[pa.Array, pa.Array]:
    """Returns `text` without the unit of each amount, and the units, with null for other text."""
    has_unit = match_regex(text, rf"^\W?[{_LETTER}].*\d|\d.*[{_LETTER}]")
    if has_unit.any():
        has_unit = has_unit & ~match_regex(text, _CODE_PATTERN)
    if not has_unit.any():
        return text, pa.nulls(len(text), text.type)
    fields = pc.extract_regex(pc.if_else(has_unit, text, None), _AMOUNT_PATTERN).flatten()
    sign, prefix, number, suffix, end = fields
    units = pc.utf8_rtrim(pc.if_else(pc.equal(suffix, ""), prefix, suffix), ".")
    amounts = pc.binary_join_element_wise(sign, number, end, pa.scalar("", text.type))
    return pc.coalesce(amounts, text), units


def normalize_unit(unit: str) -> str:
    """Returns the key by which units are compared: "Months" is "month", and "EUR" is "€"."""
    if len(unit) > 2:
        unit = re.sub(r"(?<=\w{3})s$", "", unit.lower())
    key = unit.lower() if unit.lower() in ("kr", "kg", "km", "cm", "ml", "rs") else unit
    return {"eur": "€", "euro": "€", "gbp": "£", "inr": "₹", "us$": "usd"}.get(key, key)


def is_same_unit(first: str, second: str) -> bool:
    """A dollar sign is compatible with any dollar's code."""
    keys = {normalize_unit(first), normalize_unit(second)}
    return len(keys) == 1 or ("$" in keys and bool(keys & {"usd", "cad", "aud", "nzd", "sgd"}))


def is_currency(units: pa.Array) -> NDArray[np.bool_]:
    """Returns whether each of `units` is a currency."""
    if units.null_count == len(units):
        return np.zeros(len(units), bool)
    return match_regex(units, f"^(?:{_CURRENCY}|R)$")
