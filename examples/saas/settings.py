"""What differs from one deployment to the next."""

from pydantic_settings import BaseSettings


class Settings(BaseSettings, env_prefix="SAAS_"):
    database_url: str = "sqlite+aiosqlite:///saas.db"
    worker: bool = True  # Whether the web process runs stored jobs too.
    admin_password: str = ""  # Without one, there is no dashboard.
