-- The start of every script that reads or writes lifelines. Its first key is their prefix.
--
-- A lifeline is a hash:
--   beat_ms     when Redis last ran one of its beats
--   is_fed      1 if more beats are queued. If not, its silence means nothing
--   is_lost     1 once a judge has found it silent, until its member shows a sign of life
--   connection  the number of the connection that it is on
--   mended_ms   when it last came back from a break
--   returns     how often it has. A death that was written down before a return was none
local lifelines = table.remove(KEYS, 1)
-- Beats are 200 ms apart, and an idle Redis wakes up to 100 ms late.
local FRESH_MS, SILENT_MS = 400, 800
-- After a break that all have had, all that are alive are back within this time.
local MENDING_MS = 2000

local time = redis.call('TIME')
local now_ms = time[1] * 1000 + math.floor(time[2] / 1000)

-- A member of an earlier release has no lifeline, and so is never silent or lost.
local function lifeline(name)
  local key = lifelines .. name
  local fields = redis.call(
    'HMGET', key, 'beat_ms', 'is_fed', 'is_lost', 'connection', 'mended_ms', 'returns'
  )
  local age_ms = fields[2] == '1' and now_ms - tonumber(fields[1])
  return {
    key = key,
    is_fresh = age_ms and age_ms <= FRESH_MS,
    is_silent = age_ms and age_ms > SILENT_MS,
    is_lost = fields[3] == '1',
    connection = tonumber(fields[4] or 1),
    is_mending = fields[3] ~= '1' and fields[5] and now_ms - tonumber(fields[5]) < MENDING_MS,
    returns = tonumber(fields[6] or 0),
  }
end

local function mend(line)
  local at = string.format('%d', now_ms)
  redis.call('HSET', line.key, 'is_lost', 0, 'mended_ms', at, 'returns', line.returns + 1)
end

-- Only a member whose lifeline has been whole may judge: a restart, a failover or a stall of Redis
-- silences them all. If Redis has just run the judge's beat, it has run all that were due.
local function is_lost(name, judge)
  local line = lifeline(name)
  if line.is_silent and not line.is_lost then
    local witness = lifeline(judge)
    if witness.is_fresh and not witness.is_mending then
      redis.call('HSET', line.key, 'is_lost', 1)
      return true
    end
  end
  return line.is_lost
end

