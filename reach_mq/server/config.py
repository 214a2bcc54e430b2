"""The settings that only a gateway has."""

from __future__ import annotations

import base64
from contextlib import suppress

from pydantic import Field, SecretStr, field_validator

from reach_mq.protocol.control import SILENCE
from reach_mq.protocol.messages import MAX_DELAY
from reach_mq.server.outbound import AllowList
from reach_mq.settings import Settings


class GatewaySettings(Settings):
    outbound_allow: str = ""
    webhook_secret: SecretStr | None = None
    callback_patience: float = Field(86400, ge=0, le=MAX_DELAY)
    agent_silence: float = Field(SILENCE, gt=0)
    broker_ui_url: str | None = None

    @field_validator("outbound_allow")
    @classmethod
    def _is_an_allow_list(cls, text: str) -> str:
        AllowList(text)
        return text

    @field_validator("api_token")
    @classmethod
    def _fits_a_header(cls, token: SecretStr | None) -> SecretStr | None:
        text = token.get_secret_value().strip() if token is not None else "unset"
        if not (text and text.isascii() and text.isprintable()):
            raise ValueError("use printable ASCII, as `openssl rand -hex 32` gives")
        return token

    @field_validator("webhook_secret")
    @classmethod
    def _is_a_standard_secret(cls, secret: SecretStr | None) -> SecretStr | None:
        if secret is None:
            return None
        # The signing library would skip what is not base64, and sign with a key that no receiver has.
        text = secret.get_secret_value().strip().removeprefix("whsec_").rstrip("=")
        text += "=" * (-len(text) % 4)
        with suppress(ValueError):
            if len(base64.b64decode(text, validate=True)) >= 16:
                return SecretStr(text)
        raise ValueError("expected 16 bytes or more in base64, as in `whsec_$(openssl rand -base64 32)`")
