"""Settings: arguments, then the environment, then `.env`."""

from __future__ import annotations

from pathlib import Path
from typing import Any, Literal
from urllib.parse import urlsplit

from platformdirs import user_data_path
from pydantic import Field, SecretStr, ValidationError, field_validator
from pydantic_settings import BaseSettings, SettingsConfigDict

from reach_mq.protocol.errors import ConfigError

LOOPBACK = {"localhost", "127.0.0.1", "::1"}


class Settings(BaseSettings):
    model_config = SettingsConfigDict(
        env_prefix="REACH_",
        env_file=".env",
        env_file_encoding="utf-8-sig",
        env_ignore_empty=True,
        extra="ignore",
        allow_inf_nan=False,
    )

    url: str = Field("amqp://guest:guest@localhost:5672/", repr=False)
    store_url: str | None = Field(None, repr=False)
    home: Path = Field(default_factory=lambda: user_data_path("reach-mq", appauthor=False))
    namespace: str = Field("reach", pattern=r"^[a-z0-9_-]{1,40}$")
    queue_type: Literal["classic", "quorum"] = "classic"
    default_timeout: float = Field(120, gt=0)
    max_retry: int = Field(3, ge=0)
    result_ttl: float = Field(7 * 86400, gt=0)
    max_depth: int = Field(16, ge=1)
    max_message_bytes: int = Field(8 * 2**20, ge=1024)
    files_url: str | None = Field(None, repr=False)
    files_ttl: float = Field(45 * 86400, gt=0)
    max_file_bytes: int = Field(2 * 2**30, ge=1)
    lease: float = Field(10, gt=0)
    history: bool = True
    api_token: SecretStr | None = None

    @classmethod
    def load(cls, **arguments: Any) -> Settings:
        """Read the settings. An argument that is None is left to the environment."""
        try:
            return cls(**{name: value for name, value in arguments.items() if value is not None})
        except ValidationError as error:
            problems = (f"REACH_{str(e['loc'][0]).upper()}: {e['msg']}" for e in error.errors())
            raise ConfigError(
                "; ".join(problems) + ". Check the argument, the environment and `.env`."
            ) from None
        except UnicodeDecodeError:
            raise ConfigError("`.env` is not UTF-8. Save it as UTF-8.") from None

    @field_validator("home")
    @classmethod
    def _absolute(cls, home: Path) -> Path:
        return home.expanduser().absolute()

    @field_validator("url")
    @classmethod
    def _parses(cls, urls: str) -> str:
        for url in urls.split(","):
            try:
                parts = urlsplit(url.strip())
                if parts.hostname and parts.port != 0:
                    continue
            except ValueError:
                pass  # its text may quote a piece of the password
            raise ValueError(
                "expected a URL such as amqp://user:***@host:5672/, "
                "with any of / ? # , in the password percent-encoded"
            )
        return urls

    @property
    def urls(self) -> list[str]:
        return [url.strip() for url in self.url.split(",")]

    @property
    def scheme(self) -> str:
        return urlsplit(self.urls[0]).scheme

    @property
    def over_http(self) -> bool:
        """Whether the URL is a gateway's, and not a broker's."""
        return self.scheme in ("http", "https")

    @property
    def store(self) -> str | None:
        """The store's URL. A remote broker has no default: a file per machine would break deduplication."""
        if self.store_url:
            return self.store_url
        if self.scheme == "memory":
            return self.url
        return f"sqlite:///{self.home / 'store.db'}" if self._broker_is_here else None

    @property
    def files(self) -> str | None:
        """Where files are kept. Like the store, it has a default only if all processes share this machine."""
        if self.files_url:
            return self.files_url
        return str(self.home / "files") if self.scheme == "memory" or self._broker_is_here else None

    @property
    def _broker_is_here(self) -> bool:
        return all(urlsplit(url).hostname in LOOPBACK for url in self.urls)
